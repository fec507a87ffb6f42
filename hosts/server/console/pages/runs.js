// The history of runs, and of tasks.

import { h } from "../core/dom.js";
import { compact, dollars, duration, now, tokensOf } from "../core/format.js";
import { ONCE, use } from "../core/live.js";
import { linkTo } from "../core/places.js";
import { oversees } from "../core/session.js";
import { fold, pending, pill, traceback, verbatim, when } from "../core/widgets.js";
import { forAll, forOne, OPERATIONS } from "./bulk.js";
import { field, filters, metadataField, period, statuses, useFiltered } from "./filters.js";
import { listing, sheet } from "./table.js";

const STATUSES = ["live", "running", "waiting", "blocked", "done", "failed", "aborted"];
const REASONS = "model_error hook_error no_model no_price budget_exceeded turn_limit repeated_failure invalid_output restart_limit faulted".split(" ");

export const isLive = ({ status }) => ["running", "waiting", "blocked"].includes(status);
export const homeOf = (run) => run.conversation_name ?? (run.conversation_id && `${run.parent_id ? "Subagent" : "Conversation"} ${run.conversation_id}`);
export const took = (each) => each.started && (each.ended || isLive(each)) && duration((each.ended ?? now()) - each.started);
export const runButton = (run, looks) => (isLive(run) ? forOne(OPERATIONS.abortRuns, run.id, homeOf(run), looks) : run.retryable && forOne(OPERATIONS.retryRuns, run.id, homeOf(run), looks));

function why({ reason, detail, status }) {
  const code = reason && reason !== status && h("code", {}, reason);
  return [code, detail && [" ", h("span.muted", { title: detail.slice(0, 1000) }, detail.slice(0, 300))]];
}

/** A failure's words, which unfold to all that is known of it. */
export function evidence(id, summary, ...parts) {
  function stored() {
    const query = use(`tasks/${id}/traceback`, { every: ONCE });
    return pending(query) ?? traceback(query.value.traceback);
  }
  return fold("details.evidence", `evidence ${id}`, summary, () => [parts, oversees() && stored()]);
}

const STATUS = ["Status", (each) => pill(each.status), "status"];
const TIMES = [["When", (each) => when(each.ended ?? each.started), "time"], ["Took", took, "number"]];

export const RUN_COLUMNS = [
  STATUS,
  ["Run", (run) => h("a", { href: `#runs/${run.id}`, title: run.id }, h("bdi", {}, homeOf(run) ?? run.id)), "name"],
  ["Reason", why, "wide clipped"],
  ...TIMES,
  ["Tokens", ({ usage }) => usage && tokensOf(usage) > 0 && compact(tokensOf(usage)), "number"],
  ["Cost", ({ usage }) => usage?.cost > 0 && dollars(usage.cost), "number"],
  ["", (run) => runButton(run), "controls"],
];

const TASK_COLUMNS = [
  STATUS,
  ["Task", (task) => h("code", { title: task.id }, task.label), "name"],
  ["Reason", (task) => (task.status === "failed" ? evidence(task.id, why(task), verbatim("Error", task.detail)) : why(task)), "wide clipped"],
  ["Conversation", (task) => task.conversation_id && h("a", { href: linkTo(task.conversation_id) }, h("bdi", {}, homeOf(task))), "place"],
  ...TIMES,
  ["", (task) => (isLive(task) ? forOne(OPERATIONS.abortTasks, task.id, task.label) : task.retryable && forOne(OPERATIONS.retryTasks, task.id, task.label)), "controls"],
];

/** Only what could apply to the chosen status is offered. */
function bulkButtons(retry, abort, parameters, query, nameOf) {
  const { status } = parameters;
  const live = status === "live" || isLive({ status });
  return [
    (!status || ["failed", "aborted"].includes(status)) && forAll(retry, { status: "failed", ...parameters }, query, nameOf),
    (!status || live) && forAll(abort, { status: "live", ...parameters }, query, nameOf),
  ];
}

export function runsPage({ parameters }) {
  const query = useFiltered("runs", parameters);
  return {
    title: "Runs",
    actions: bulkButtons(OPERATIONS.retryRuns, OPERATIONS.abortRuns, parameters, query, homeOf),
    body: sheet(
      "runs",
      filters(statuses(...STATUSES), field("Reason", "reason", "Any", REASONS), period(), field("Conversation", "conversation", "Name or id"), metadataField()),
      listing(query, RUN_COLUMNS, "No run matches."),
    ),
  };
}

export function tasksPage({ parameters }) {
  const query = useFiltered("tasks/history", parameters);
  return {
    title: "Tasks",
    actions: bulkButtons(OPERATIONS.retryTasks, OPERATIONS.abortTasks, parameters, query, (task) => task.label),
    body: sheet(
      "tasks",
      filters(statuses(...STATUSES), field("Kind", "kind", "Any"), field("Reason", "reason", "Any", ["failed", "faulted", "orphaned", "restart_limit"]), period(), metadataField()),
      listing(query, TASK_COLUMNS, "No task matches."),
    ),
  };
}
