// Every action has a visible state. It belongs to a key, not to a node, so it lasts while the person is elsewhere.

import { h } from "./dom.js";
import { drawNow, redraw } from "./frame.js";
import { outage, refresh } from "./live.js";
import "./steady.js";

const actions = new Map();

/** `{verb, state, result, problem}`, where the state is "sending", "done" or "failed". */
export const actionOf = (key) => actions.get(key);

/** A key stands for one decision about one thing, so it is taken only once, unless that failed. */
export const isTaken = (key) => ["sending", "done"].includes(actions.get(key)?.state);

async function act(key, verb, work) {
  if (isTaken(key)) return;
  const action = { verb, state: "sending" };
  actions.set(key, action);
  drawNow();
  try {
    Object.assign(action, { result: await work(), state: "done" });
  } catch (error) {
    // Without an answer nobody knows whether it arrived.
    Object.assign(action, { state: "failed", problem: `${verb} ${error.passing ? "was not confirmed" : "was refused"}. ${error.message}` });
  }
  refresh();
  redraw();
}

export function actionButton(key, verb, work, { text = verb, ...properties } = {}) {
  const busy = actionOf(key)?.state === "sending" && actionOf(key).verb === verb;
  const onclick = () => act(key, verb, work);
  return h("button.steady", { "key": `${key} ${verb}`, "type": "button", "disabled": isTaken(key), "aria-busy": busy, onclick, ...properties }, text);
}

/** What is being sent, or why it was not. */
export function progress(key) {
  const { verb, state, problem } = actionOf(key) ?? {};
  if (state === "failed") return h("span.progress.bad", { role: "alert" }, problem);
  return state === "sending" && h("span.progress", { role: "status" }, `Sending ${verb}…`, outage() && " It waits for the server.");
}
