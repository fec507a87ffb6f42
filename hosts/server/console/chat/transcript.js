// The entries of one conversation, with each call's result and decision folded into the call.

import { h, memo } from "../core/dom.js";
import { exactly, gist, plainJson } from "../core/format.js";
import { redraw } from "../core/frame.js";
import { growingMarkdown, markdown, treeOf } from "../core/markdown.js";
import { linkTo } from "../core/places.js";
import { may } from "../core/session.js";
import { copied, copyButton, pill } from "../core/widgets.js";
import { attachments } from "./attachments.js";

const NOTES = { compaction: "Older messages were summarized", reset: "The context was reset", system: "System prompt" };
const CLOCK = new Intl.DateTimeFormat([], { timeStyle: "short" });

const shownRaw = new Set();

const callsOf = (entry) => (entry.kind === "assistant" && entry.data.calls) || [];

/** `found` is the id of an entry to mark. */
export function transcript({ id, entries, view: { tools, streaming } }, found, onFork) {
  const byCall = (kind) => new Map(entries.filter((each) => each.kind === kind).map((each) => [each.data.call, each]));
  const [results, requests, decisions] = ["tool_result", "approval_request", "approval_decision"].map(byCall);
  const live = new Map(tools.map((each) => [each.call_id, each]));
  const made = new Set(entries.flatMap(callsOf).map((each) => each.id));
  const fate = (call) => [results.get(call), live.get(call), requests.get(call), decisions.get(call)];
  function draw(entry) {
    const { kind, text, error, data } = entry;
    if (made.has(data.call) && (kind === "tool_result" || kind === "approval_request")) return null;
    const tree = kind === "assistant" && error !== "model_error" && text ? treeOf(text) : null;
    const calls = kind === "tool_result" ? [{ id: data.call, name: data.name, arguments: {} }] : callsOf(entry);
    const inputs = [tree, shownRaw.has(entry.id), copied === text, may(), ...calls.flatMap((each) => fate(each.id))];
    const view = memo(entry, inputs, () => article(id, entry, tree, calls.map((each) => callCard(id, each, ...fate(each.id))), onFork));
    const marked = found && [entry, ...calls.flatMap((each) => fate(each.id))].some((each) => each?.id === found);
    return marked ? h("article", { ...view.props, class: `${view.props.class ?? ""} found` }, ...view.children) : view;
  }
  return [
    h("div#entries", { role: "log" }, entries.map(draw)),
    h("div#streaming", {}, streaming && h("article.assistant", {}, thinking(streaming.thinking), growingMarkdown(streaming.text))),
  ];
}

function article(conversation, entry, tree, cards, onFork) {
  const { id: key, kind, text, error, data } = entry;
  const raw = shownRaw.has(key);
  const toggleRaw = () => (shownRaw.delete(key) || shownRaw.add(key), redraw());
  const footer = h(
    "footer", {},
    h("time", { title: exactly(entry.time) }, CLOCK.format(entry.time * 1000)),
    kind === "assistant" && text && h("button.quiet", { "onclick": toggleRaw, "aria-pressed": raw }, "Raw"),
    text && copyButton(text),
    may() && !cards.length && h("button.quiet", { onclick: () => onFork(key) }, "Fork here"),
  );
  if (kind === "user") return h("article.user", { key }, h("p", { dir: "auto" }, text, attachments(conversation, entry)), footer);
  if (kind === "tool_result") return h("article", { key }, cards);
  if (kind === "assistant" && error === "model_error") return h("article.failure", { key }, h("strong", {}, "The request failed"), h("p", {}, text));
  if (kind === "assistant") {
    const body = text && (raw ? h("pre.raw", {}, text) : markdown(text, tree));
    return h("article.assistant", { key }, thinking(data.thinking), body, (error || data.truncated) && pill("cut off"), (text || !cards.length) && footer, cards);
  }
  if (kind === "approval_request") return h("article.note", { key }, "Approval was asked for ", h("code", {}, `${data.tool}(${gist(data.arguments)})`));
  if (kind === "approval_decision") return h("article.note.decision", { key, title: exactly(entry.time) }, decisionInWords(data));
  const sections = kind === "system" && Object.entries(data.sections ?? {}).map(([name, body]) => `[${name}]\n${body ?? "(gone)"}`);
  const known = Object.hasOwn(NOTES, kind);
  const body = sections ? sections.join("\n\n") : [text, !known && Object.keys(data).length && plainJson(data, 2)].filter(Boolean).join("\n");
  return h("article.note", { key }, h("details", {}, h("summary", {}, known ? NOTES[kind] : `${kind}: ${text.slice(0, 80)}`), h("pre", {}, body || "(no text)")));
}

function decisionInWords({ tool, verdict, by, reason, asked, arguments: edited }) {
  const call = h("code", {}, tool, (edited ?? asked) && `(${gist(edited ?? asked)})`);
  if (verdict === "expired") return ["Nobody decided on ", call, " in time"];
  return [h("bdi", {}, by ?? "The app"), ` ${verdict} `, call, edited && asked && [" in place of ", h("code", {}, gist(asked))], reason && [": ", h("bdi", {}, reason)]];
}

function callCard(conversation, call, result, live, request, decision) {
  // A hook may change the model's arguments before the person sees them, and the person may change them again.
  const asked = request?.data.arguments ?? decision?.data.asked ?? call.arguments;
  const { verdict, by, arguments: edited } = decision?.data ?? {};
  const output = result?.text ?? live?.output ?? "";
  const tail = result ? output.replace(/^\[A person changed the arguments to .*\n/, (note) => (edited ? "" : note)).slice(0, 300) : output.slice(-300).trimEnd().split("\n").at(-1);
  const child = result?.data.details?.conversation ?? live?.sleep?.details?.subagent;
  const part = (label, text) => text && h("div.part", {}, h("small", {}, label), h("pre", { class: label === "Output" && "output" }, text));
  const link = typeof child === "string" && /^c\d+_\w+$/.test(child) && h("a", { href: linkTo(child) }, "Open the subagent");
  const attached = result && attachments(conversation, result);
  return h(
    "div.call", { key: call.id },
    h(
      "details", {},
      h("summary", {}, h("code", {}, call.name), h("span.gist", {}, gist(edited ?? asked)), edited && pill("edited"), stateOf(result, live, verdict)),
      part(edited ? "Asked for" : "Arguments", gist(asked) && plainJson(asked, 2)),
      part(`Allowed by ${by ?? "the app"} as`, edited && plainJson(edited, 2)),
      part("Output", output),
      (attached || link) && h("div.part", {}, attached, link),
    ),
    tail.trim() && h("p.tail", {}, tail.trim()),
  );
}

function stateOf(result, live, verdict) {
  if (verdict === "denied" || verdict === "expired") return pill(verdict);
  if (result) return result.error ? pill(result.error, "bad") : pill("done");
  if (!live) return pill("no result");
  if (live.aborting) return pill("aborting");
  if (live.sleep?.signal === "approval") return pill("needs approval");
  return pill(live.sleep?.details?.subagent ? "with a subagent" : live.status);
}

const thinking = (text) => text && h("details.thinking", {}, h("summary", {}, "Thinking"), h("p", {}, text));
