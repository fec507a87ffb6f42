// The open conversation: its stream, and all that a person does to it.

import { call, insist, requestId, watch } from "./api.js";
import { drawDocuments } from "./documents.js";
import { $, ask, linkTo, notify, reported, setText } from "./dom.js";
import { drawFigures, drawInbox, titleOf } from "./panels.js";
import { Transcript } from "./transcript.js";

const drafts = new Map();

export class OpenConversation {
  view = null;
  #stream = null;
  #closed = false;
  #drawing = false;
  #unsent = [];
  #unsettled = new Set();
  #sending = Promise.resolve();

  /** `onChange` is called when the panels around it may be out of date. */
  constructor(id, onChange) {
    this.id = id;
    this.path = `conversations/${id}`;
    this.onChange = onChange;
    this.transcript = new Transcript(id, (entry) => this.fork(entry));
    $("message").value = drafts.get(id) ?? "";
    this.follow();
  }

  /** A browser has six connections to a server for all its tabs, so a hidden tab gives up its stream. */
  follow() {
    this.#stream?.abort();
    if (document.hidden || this.#closed) return;
    this.#stream = new AbortController();
    const onView = (view, operations) => {
      $("offline").hidden = true;
      this.view = view;
      this.transcript.take(view);
      this.#drawSoon();
      if (!operations?.every(([name]) => name === "append")) this.onChange();
    };
    const onAway = (error) => {
      setText($("offline"), `${error.message} Trying again…`);
      $("offline").hidden = false;
    };
    watch(`${this.path}/watch`, this.#stream.signal, onView, onAway).catch((error) => notify(error.message));
  }

  close() {
    drafts.set(this.id, $("message").value);
    this.#closed = true;
    this.#stream?.abort();
  }

  send(lane) {
    const text = $("message").value.trim();
    if (!text) return;
    const message = { id: requestId(), text };
    $("message").value = "";
    notify("");
    this.#unsent.push(message);
    this.#drawSoon(true);
    this.#sending = this.#sending.then(async () => {
      try {
        this.#track(await insist(`${this.path}/submissions`, { content: text, request_id: message.id, when_busy: lane }));
      } catch (error) {
        notify(`${error.message} Your message is back in the box of ${this.view ? titleOf(this.view.conversation) : this.id}.`);
        if (this.#closed) drafts.set(this.id, `${text}\n${drafts.get(this.id)}`.trim());
        else $("message").value = `${text}\n${$("message").value}`.trim();
      }
      this.#unsent.shift();
      this.#drawSoon();
    });
  }

  abort = reported(() => call(`${this.path}/abort?wait=false`, {}));

  retry = reported(async () => this.#track(await insist(`${this.path}/retry`, { request_id: requestId() })));

  fork(at = null) {
    const explanation = `A new conversation that has the entries up to ${at ? "this one" : "now"}, and shares nothing later.`;
    ask({ title: "Fork", explanation, label: "Name (optional)", verb: "Fork" }, async (name) => {
      if (name && (await findByName(name))) throw new Error("A conversation has that name already. Choose another.");
      location.hash = linkTo((await call(`${this.path}/fork`, { name: name || null, at })).id);
    });
  }

  compact() {
    const explanation = "A summary replaces the older messages in what the model sees. The transcript keeps them all.";
    ask({ title: "Compact", explanation, label: "What to keep (optional)", verb: "Compact" }, async (instructions) => {
      const { id } = await call(`${this.path}/compact`, { instructions: instructions || null });
      reported(async () => {
        let task;
        do task = await insist(`tasks/${id}?wait=20`);
        while (task.status !== "terminal" && !this.#closed);
        if (task.result === null && !this.#closed) notify(task.error ?? "There is nothing old enough to summarize.");
      })();
    });
  }

  reset() {
    const explanation = "The model starts afresh, and a live run ends. The transcript keeps every entry.";
    ask({ title: "Reset", explanation, label: "What it should know (optional)", verb: "Reset" }, (text) =>
      insist(`${this.path}/reset`, { text, request_id: requestId() }),
    );
  }

  showEarlier = reported(async () => {
    await this.transcript.loadEarlier();
    const scroller = $("scroller");
    const below = scroller.scrollHeight - scroller.scrollTop;
    if (!this.#closed) this.transcript.draw();
    scroller.scrollTop = scroller.scrollHeight - below;
  });

  /** Some ends, such as a spent budget, leave no entry, so the sender is told. */
  async explainSilence() {
    for (const id of this.#unsettled) {
      const { status, reason, detail } = await call(`submissions/${id}`);
      if (status === "done" || status === "unanswered") this.#unsettled.delete(id);
      if (reason && !["aborted", "reset", "model_error"].includes(reason)) notify(`No answer (${reason}). ${detail ?? ""}`);
    }
  }

  #track(submission) {
    this.#unsettled.add(submission.id);
    this.onChange();
  }

  #drawSoon(toEnd = false) {
    if (toEnd) $("scroller").scrollTop = $("scroller").scrollHeight;
    if (this.#drawing) return;
    this.#drawing = true;
    requestAnimationFrame(() => {
      this.#drawing = false;
      if (!this.#closed && this.view) this.#draw(this.view);
    });
  }

  #draw(view) {
    const info = view.conversation;
    const busy = info.run_id !== null;
    const first = $("composer").hidden;
    this.transcript.draw();
    drawInbox(view.inbox, this.#unsent.filter(({ id }) => !view.inbox.some((each) => each.request_id === id)));
    drawFigures(view);
    drawDocuments(this.path, view.documents);
    document.title = `${titleOf(info)} · Repertory`;
    setText($("title"), titleOf(info));
    const asks = view.tools.some((each) => each.sleep?.signal === "approval");
    setText($("state"), asks ? "needs approval" : busy ? "working" : "idle");
    $("state").className = `pill ${asks ? "warn" : busy ? "busy" : ""}`;
    Object.assign($("parent"), { hidden: !info.parent_id, href: linkTo(info.parent_id) });
    setText($("empty"), view.entries.length ? "" : "Nothing has been said yet.");
    $("composer").hidden = $("actions").hidden = $("state").hidden = false;
    $("abort").hidden = $("later").hidden = !busy;
    $("retry").hidden = busy || !(view.entries.at(-1)?.error || view.inbox.length);
    setText($("send"), busy ? "Steer" : "Send");
    setText($("hint"), busy ? "Enter steers · Alt+Enter queues" : "Enter sends · Shift+Enter for a new line");
    $("message").placeholder = busy ? "Steer the agent while it works…" : "Message the agent…";
    if (first && matchMedia("(hover: hover)").matches && !$("dialog").open && document.activeElement !== $("filter")) $("message").focus();
  }
}

/** A browser would take "." and ".." for steps in the path, so those can be opened only from the list. */
export async function findByName(name) {
  if (/^\.\.?$/.test(name)) return null;
  return insist(`conversations/${encodeURIComponent(name)}`).catch((error) => {
    if (error.status !== 404) throw error;
  });
}
