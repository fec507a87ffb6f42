// A message stays in the tab's memory until the transcript has it. So an outage, an abort or a reload loses none.
//
//   sending ─┬─ queued ─┬─ (placed, and forgotten)
//            │          └─ withdrawn
//            └─ not sent

import { actionButton, progress } from "../core/actions.js";
import { call, insist, PATIENCE, requestId, withQuery } from "../core/api.js";
import { $, h } from "../core/dom.js";
import { plural } from "../core/format.js";
import { drawNow, redraw } from "../core/frame.js";
import { SELDOM, use } from "../core/live.js";
import { keep, may, me, memory } from "../core/session.js";
import { pill } from "../core/widgets.js";

const MOST_ROWS = 100;
const LANES = { steer: "steering", follow_up: "queued", write: "to be added" };

const pumping = new Set();

const messagesOf = (conversation) => memory.messages.filter((each) => each.conversation === conversation);
export const unsentIn = (conversation) => messagesOf(conversation).find(({ state }) => state === "sending" || state === "not sent")?.state;
export const draftOf = (conversation) => memory.drafts[conversation] ?? "";

export function setDraft(conversation, text) {
  if (text) memory.drafts[conversation] = text;
  else delete memory.drafts[conversation];
  changed();
}

function changed() {
  keep();
  redraw();
}

function forget(message) {
  memory.messages = memory.messages.filter((each) => each !== message);
  changed();
}

export function send(conversation, text, lane) {
  memory.messages.push({ id: requestId(), conversation, text, lane, state: "sending", deadline: Date.now() + PATIENCE });
  pump(conversation);
}

/** After a reload. */
export function resumeSending() {
  for (const { conversation } of memory.messages) pump(conversation);
}

/** One at a time, so that they arrive in order. */
async function pump(conversation) {
  changed();
  if (pumping.has(conversation)) return;
  pumping.add(conversation);
  const waiting = () => messagesOf(conversation).filter(({ state }) => state === "sending");
  for (let message; (message = waiting()[0]); ) {
    try {
      if (Date.now() > message.deadline) throw new Error("The server did not confirm it in time.");
      const body = { content: message.text, request_id: message.id, when_busy: message.lane };
      follow(message, await insist(`conversations/${conversation}/submissions`, body, message.deadline));
    } catch (error) {
      for (const each of waiting()) Object.assign(each, { state: "not sent", problem: each === message ? error.message : "The one before it was not sent." });
      changed();
    }
  }
  pumping.delete(conversation);
}

function follow(message, { id, status, input_id: entry }) {
  if (entry) return forget(message);
  Object.assign(message, { submission: id, state: status === "queued" ? "queued" : "withdrawn", problem: null });
  changed();
}

/** Keeps the text of queued messages that came from elsewhere, before they are withdrawn from here. */
export function adopt(conversation, queued) {
  for (const { id, lane, text, request_id: request } of queued.slice(0, MOST_ROWS)) {
    const known = messagesOf(conversation).some((each) => each.id === (request ?? id));
    if (!known && text && lane !== "write") memory.messages.push({ id: request ?? id, conversation, text, lane, state: "queued", submission: id });
  }
  changed();
}

function sendAgain(message) {
  // One that was not confirmed may have arrived, so it keeps its request id.
  if (message.state === "withdrawn") {
    forget(message);
    return send(message.conversation, message.text, message.lane);
  }
  Object.assign(message, { state: "sending", deadline: Date.now() + PATIENCE, problem: null });
  pump(message.conversation);
}

function edit(message) {
  setDraft(message.conversation, [draftOf(message.conversation), message.text].filter(Boolean).join("\n"));
  forget(message);
  drawNow();
  $("message")?.focus();
}

/** The conversation's inbox and this tab's messages, as one list. A message has one row from first to last. */
export function inbox(conversation, queued) {
  const rows = new Map((queued ?? []).slice(0, MOST_ROWS).map((item) => [item.request_id ?? item.id, { item }]));
  for (const message of messagesOf(conversation)) rows.set(message.id, { ...rows.get(message.id), message });
  const place = ({ item, message }) => item?.id ?? message.submission ?? "~";
  const ordered = [...rows].sort(([, one], [, other]) => (place(one) > place(other)) - (place(one) < place(other)));
  return h(
    "ul#inbox.scrolls", { "aria-label": "Queued and unsent messages" },
    ordered.map(([key, { item, message }]) => (item ? queuedRow(key, conversation, item) : ownRow(key, message))),
    queued?.length > MOST_ROWS && h("li.muted", {}, `And ${plural(queued.length - MOST_ROWS, "more message")}.`),
  );
}

function queuedRow(key, conversation, item) {
  const [action, sender] = [`withdraw ${item.id}`, item.metadata?.sender];
  async function withdraw() {
    adopt(conversation, [item]);
    if (!(await insist(`submissions/${item.id}/withdraw`, {})).withdrawn) throw new Error("It is no longer queued.");
  }
  return h(
    "li", { key }, pill(LANES[item.lane]), h("bdi", {}, item.text || item.kind),
    h("div.buttons", {}, sender && sender !== me.name && h("small", {}, String(sender)), may() && actionButton(action, "Withdraw", withdraw, { class: "quiet" })),
    progress(action),
  );
}

function ownRow(key, message) {
  const { state, text, problem, submission } = message;
  if (state === "queued") {
    // It has left the inbox, and only the server knows which way.
    const lost = (error) => (error.passing ? Promise.reject(error) : { id: submission });
    use(`submissions/${submission}`, { load: async () => follow(message, await call(`submissions/${submission}`).catch(lost)) });
  }
  if (state === "not sent") {
    // It may have arrived all the same, and then an edited copy would say it twice.
    const path = withQuery(`conversations/${message.conversation}/submissions`, { request_id: message.id });
    use(path, { every: SELDOM, load: async () => follow(message, await call(path)) });
  }
  const button = (label, onclick) => h("button.quiet.steady", { key: label, onclick: () => onclick(message) }, label);
  const returned = state === "withdrawn" || state === "not sent";
  return h(
    "li", { key }, pill(state === "queued" ? LANES[message.lane] : state), h("bdi", {}, text),
    h("div.buttons", {}, returned && [button("Discard", forget), button("Edit", edit), button("Send again", sendAgain)]),
    problem && h("span.progress.bad", { role: "alert" }, problem),
  );
}
