// Where a conversation stands: one word for its header, and if it is not simply working or idle, why and what to do.

import { actionButton, progress } from "../core/actions.js";
import { call, insist } from "../core/api.js";
import { h } from "../core/dom.js";
import { duration, exactly, now, plural } from "../core/format.js";
import { may } from "../core/session.js";
import { send } from "./outbox.js";

const REASONS = {
  aborted: "The run was aborted",
  model_error: "The request to the model failed",
  hook_error: "A hook failed",
  no_model: "The agent has no model that can be asked",
  no_price: "The model has no price to count against the budget",
  budget_exceeded: "The budget is spent",
  turn_limit: "The run reached its limit of turns",
  repeated_failure: "The model kept making a call that fails",
  invalid_output: "The answer does not fit its type",
  nothing_to_answer: "There was nothing to answer",
  restart_limit: "The run crashed too often",
  faulted: "The run met a bug",
};

/** What a conversation's info alone tells. */
export function stateOf({ run_id: run, stopped }, approvals) {
  if (approvals) return "needs approval";
  return run ? "working" : !stopped ? "idle" : stopped.reason === "aborted" ? "aborted" : "failed";
}

/** `{state, banner}`. `nodes` are its live tasks and its subagents'. */
export function standing({ id, path, view, entries }, nodes, approvals) {
  const { run_id: run, stopped } = view.conversation;
  const state = stateOf(view.conversation, approvals || view.tools.some((each) => each.sleep?.signal === "approval"));
  const last = entries.findLast(({ kind }) => ["user", "assistant", "reset"].includes(kind));
  if (run) {
    const stuck = nodes.find(({ task }) => task.blocked && !task.background);
    if (stuck) return { state: "blocked", banner: banner("bad", `The ${stuck.label} is blocked`, stuck.task.blocked) };
    const paused = nodes.find(({ task }) => task.kind === "repertory.run" && !task.background && task.sleep?.until)?.task;
    if (paused) return { state: approvals ? state : "waiting", banner: pause(paused, id, last) };
    const held = nodes.find(({ task }) => task.id === run)?.task.held;
    return held ? { state: "waiting", banner: banner("warn", "The run has not started", held) } : { state };
  }
  // A store that was migrated has no `stopped` for its earlier runs.
  if (stopped || last?.error || view.inbox.length) {
    const { reason = last?.error, detail, run_id: failed } = stopped ?? {};
    // Whoever retries this failure, and however often, it is retried once.
    const key = `retry ${failed ?? entries.at(-1)?.id}`;
    const retry = may() && actionButton(key, "Retry", () => insist(`${path}/retry`, { request_id: key }));
    const behind = view.inbox.length > 0 && ` ${plural(view.inbox.length, "message")} will go on after a retry.`;
    const title = [REASONS[reason] ?? "The run gave no answer", reason && h("code", {}, reason)];
    const timeline = failed && h("a", { href: `#runs/${failed}` }, "Timeline");
    return { state, banner: banner(reason === "aborted" ? "" : "bad", title, [reason !== "model_error" && detail, behind], [timeline, retry], progress(key)) };
  }
  if (!last?.data.truncated) return { state };
  const goOn = may() && actionButton(`continue ${last.id}`, "Continue", () => send(id, "Continue where you were cut off.", "follow_up"));
  return { state, banner: banner("warn", "The answer was cut off", "It reached the limit on output, or a content filter stopped it.", goOn) };
}

function pause({ id, conversation_id: conversation, sleep: { until }, state }, home, last) {
  const key = `hurry ${id} ${until}`;
  const title = `${conversation === home ? "Waiting" : "A subagent is waiting"} ${state?.deferred ? "for the provider to finish the reply" : "to ask the model again"}`;
  const left = until - now() < 1 ? "a moment" : duration(Math.ceil(until - now())).replace(".0", "");
  const cause = conversation === home && last?.error === "model_error" && ` The last one failed: ${last.text.slice(0, 200)}`;
  const hurry = may() && actionButton(key, "Retry now", () => call(`conversations/${conversation}/hurry`, {}));
  return banner("warn", title, [h("span", { "title": exactly(until), "aria-live": "off" }, `The next try is in ${left}.`), cause], hurry, progress(key));
}

const banner = (tone, title, text, buttons, status) =>
  h("section#standing", { class: tone, role: "status" }, h("div", {}, h("strong", {}, title), h("p", {}, text), status), h("div.buttons", {}, buttons));
