// The entries of one conversation, with each call's result folded into the call.

import { call } from "./api.js";
import { attachments } from "./attachments.js";
import { $, element, linkTo, plainJson, setText, sync } from "./dom.js";
import { markdown } from "./markdown.js";

const ON_THE_CARD = ["tool_result", "approval_request"];
const NOTES = { compaction: "Older messages were summarized", reset: "The context was reset", system: "System prompt" };

export class Transcript {
  #entries = [];
  #earlier = false;
  #cards = new Map();
  #view = { entries: [], tools: [], streaming: null };
  #streamed = null;

  constructor(id, onFork) {
    this.id = id;
    this.onFork = onFork;
  }

  static clear() {
    sync($("entries"), [], null, null);
    $("streaming").replaceChildren();
    $("earlier").hidden = true;
  }

  /** Keeps the entries that slide out of the view's window, unless some were missed in between. */
  take(view) {
    if (view.entries !== this.#view.entries) {
      const overlap = this.#entries.findLastIndex((each) => each.id === view.entries[0]?.id);
      if (overlap < 0) this.#earlier = view.earlier;
      this.#entries = [...this.#entries.slice(0, Math.max(0, overlap)), ...view.entries];
    }
    this.#view = view;
  }

  async loadEarlier() {
    const first = this.#entries[0].id;
    const page = await call(`conversations/${this.id}/entries?reverse=true&before=${first}`);
    if (this.#entries[0].id !== first) return;
    this.#entries = [...page.items.reverse(), ...this.#entries];
    this.#earlier = page.next !== null;
  }

  draw() {
    const { tools, streaming } = this.#view;
    const calls = new Set(this.#entries.flatMap((entry) => (entry.kind === "assistant" && entry.data.calls) || []).map((each) => each.id));
    const results = new Map(this.#entries.filter((each) => each.kind === "tool_result").map((each) => [each.data.call, each]));
    const shown = this.#entries.filter((each) => !(ON_THE_CARD.includes(each.kind) && calls.has(each.data.call)));
    sync($("entries"), shown, (each) => each.id, (each) => this.#entry(each));
    for (const [id, card] of this.#cards) {
      if (card.node.isConnected) card.update(results.get(id), tools.find((each) => each.call_id === id));
      else this.#cards.delete(id);
    }
    $("earlier").hidden = !this.#earlier;
    if (streaming !== this.#streamed) this.#drawStream((this.#streamed = streaming));
  }

  #drawStream(streaming) {
    if (!streaming) return $("streaming").replaceChildren();
    if (!$("streaming").firstChild) $("streaming").append(element("article.assistant", {}, thinking(" "), element("div")));
    const [thoughts, text] = $("streaming").firstChild.children;
    thoughts.hidden = !streaming.thinking;
    setText(thoughts.lastChild, streaming.thinking);
    text.replaceWith(markdown(streaming.text));
  }

  #card(id, name, given) {
    const card = new CallCard(this.id, name, given);
    this.#cards.set(id, card);
    return card.node;
  }

  #entry(entry) {
    const { kind, text, error, data } = entry;
    const time = new Date(entry.time * 1000);
    const footer = element(
      "footer", {},
      element("time", { dateTime: time.toISOString(), title: time.toLocaleString() }, time.toLocaleTimeString([], { timeStyle: "short" })),
      element("button.quiet.writes", { onclick: () => this.onFork(entry.id) }, "Fork here"),
    );
    if (kind === "user") return element("article.user", {}, element("p", { dir: "auto" }, text, attachments(this.id, entry)), footer);
    if (kind === "tool_result") return element("article", {}, this.#card(data.call, data.name, {}));
    if (kind === "assistant" && error === "model_error") {
      return element("article.failure", {}, element("strong", {}, "The request failed"), element("p", {}, text));
    }
    if (kind === "assistant") {
      const cards = (data.calls ?? []).map((each) => this.#card(each.id, each.name, each.arguments));
      const cut = error && element("span.pill", {}, "cut off");
      return element("article.assistant", {}, thinking(data.thinking), text && markdown(text), cut, cards, !cards.length && footer);
    }
    if (kind === "approval_decision") return element("article.note", {}, text, data.reason && ` (${data.reason})`);
    const sections = kind === "system" && Object.entries(data.sections ?? {}).map(([name, body]) => `[${name}]\n${body ?? "(gone)"}`);
    const known = Object.hasOwn(NOTES, kind);
    const body = sections ? sections.join("\n\n") : [text, !known && Object.keys(data).length && plainJson(data, 2)].filter(Boolean).join("\n");
    const summary = element("summary", {}, known ? NOTES[kind] : `${kind}: ${text.slice(0, 80)}`);
    return element("article.note", {}, element("details", {}, summary, element("pre", {}, body || "(no text)")));
  }
}

class CallCard {
  #state = element("span.pill");
  #output = element("pre.output");
  #extras = element("div.extras");
  #tail = element("p.tail");
  #result;

  constructor(conversation, name, given) {
    this.conversation = conversation;
    const gist = Object.values(given).map((value) => (typeof value === "string" ? plainJson(value).slice(1, -1) : plainJson(value)));
    const summary = element("summary", {}, element("code", {}, name), element("span.gist", {}, gist.join(", ").slice(0, 300)), this.#state);
    const details = element("details", {}, summary, gist.length > 0 && element("pre", {}, plainJson(given, 2)), this.#output, this.#extras);
    this.node = element("div.call", {}, details, this.#tail);
  }

  update(result, live) {
    if (result && result === this.#result) return;
    this.#result = result;
    const [state, tone] = stateOf(result, live);
    setText(this.#state, state);
    this.#state.className = `pill ${tone}`;
    const output = result?.text ?? live?.output ?? "";
    setText(this.#output, output);
    setText(this.#tail, (result ? output.slice(0, 300) : output.slice(-300).trimEnd().split("\n").at(-1)).trim());
    const child = result?.data.details?.conversation ?? live?.sleep?.details?.subagent;
    const link = typeof child === "string" && /^c\d+_\w+$/.test(child) && element("a", { href: linkTo(child) }, "Open the subagent");
    if (result || !this.#extras.firstChild) this.#extras.replaceChildren(...[result && attachments(this.conversation, result), link].filter(Boolean));
  }
}

function stateOf(result, live) {
  if (result) return result.error ? [result.error.replaceAll("_", " "), "bad"] : ["done", "good"];
  if (!live) return ["no result", ""];
  if (live.aborting) return ["aborting", "bad"];
  if (live.sleep?.signal === "approval") return ["needs approval", "warn"];
  if (live.sleep?.details?.subagent) return ["with a subagent", "busy"];
  return live.status === "running" ? ["running", "busy"] : [live.status, ""];
}

const thinking = (text) => text && element("details.thinking", {}, element("summary", {}, "Thinking"), element("p", {}, text));
