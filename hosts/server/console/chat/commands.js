// What is done to a conversation through a dialog.

import { call, insist, requestId } from "../core/api.js";
import { ask } from "../core/dialog.js";
import { notify } from "../core/notice.js";
import { linkTo } from "../core/places.js";

/** Null if the caller has none of that name. A browser would take "." and ".." for steps in the path. */
export async function findByName(name) {
  if (/^\.\.?$/.test(name)) return null;
  return call(`conversations/${encodeURIComponent(name)}`).catch((error) => ([403, 404].includes(error.status) ? null : Promise.reject(error)));
}

export function create() {
  const explanation = "Programs can reach it by its name. A name that is taken opens that conversation.";
  ask({ title: "New conversation", explanation, label: "Name (optional)", verb: "Create" }, async (name) => {
    location.hash = linkTo((await call("conversations", { name: name || null })).id);
  });
}

export function fork(path, at = null) {
  const explanation = `A new conversation that has the entries up to ${at ? "this one" : "now"}, and shares nothing later.`;
  ask({ title: "Fork", explanation, label: "Name (optional)", verb: "Fork" }, async (name) => {
    if (name && (await findByName(name))) throw new Error("A conversation has that name already. Choose another.");
    location.hash = linkTo((await call(`${path}/fork`, { name: name || null, at })).id);
  });
}

export function compact(path) {
  const explanation = "A summary replaces the older messages in what the model sees. The transcript keeps them all.";
  ask({ title: "Compact", explanation, label: "What to keep (optional)", verb: "Compact" }, async (instructions) => {
    reportSummary(await call(`${path}/compact`, { instructions: instructions || null })).catch((error) => notify(error.message));
  });
}

async function reportSummary(task) {
  while (task.status !== "terminal") task = await insist(`tasks/${task.id}?wait=20`);
  if (task.result === null) notify(task.error ?? "There is nothing old enough to summarize.");
}

export function reset(path) {
  const explanation = "The model starts afresh, and a live run ends. The transcript keeps every entry.";
  const request = requestId();
  ask({ title: "Reset", explanation, label: "What it should know (optional)", verb: "Reset" }, (text) => call(`${path}/reset`, { text, request_id: request }));
}
