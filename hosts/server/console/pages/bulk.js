// Retrying, resending, aborting or dropping one thing or many. A dry run comes first, and then only what it showed is done.

import { actionButton, actionOf, progress } from "../core/actions.js";
import { call, insist, requestId } from "../core/api.js";
import { closeDialog, openDialog } from "../core/dialog.js";
import { h } from "../core/dom.js";
import { count, gist, plural } from "../core/format.js";
import { redraw } from "../core/frame.js";
import { ONCE, use } from "../core/live.js";
import { may } from "../core/session.js";
import { pending } from "../core/widgets.js";
import { filterOf } from "./filters.js";

const AT_ONCE = 1000;
const LISTED = 50;

export const OPERATIONS = {
  retryRuns: { route: "runs/retry", verb: "Retry", past: "retried", noun: "run", effect: "Each asks the model again, from where it stopped." },
  abortRuns: { route: "runs/abort", verb: "Abort", past: "aborted", noun: "run", effect: "Their calls and subagents stop, and queued messages are withdrawn.", danger: true },
  retryTasks: { route: "tasks/history/retry", verb: "Retry", past: "retried", noun: "task", right: "operate", effect: "Each runs again." },
  abortTasks: { route: "tasks/history/abort", verb: "Abort", past: "aborted", noun: "task", right: "abort_task", effect: "All that they own stops too.", danger: true },
  resend: { route: "dead-letters/resend", verb: "Resend", past: "resent", noun: "message", right: "operate", effect: "Each goes to its actor's mailbox again." },
  drop: { route: "dead-letters/drop", verb: "Drop", past: "dropped", noun: "message", right: "operate", effect: "They leave this list, and cannot be resent.", danger: true },
};

export const forOne = (operation, id, name, looks = "quiet") =>
  may(operation.right) && h("button.steady", { key: operation.verb, class: looks, onclick: () => review(operation, () => ({ ids: [id] }), new Map([[id, name]])) }, operation.verb);

/** For all that the filters match, on any page of the list. `nameOf` words those of them that `query` has. */
export function forAll(operation, parameters, query, nameOf) {
  const names = () => new Map(query.value?.items.map((item) => [item.id, nameOf(item)]));
  const onclick = () => review(operation, () => ({ filter: filterOf(parameters) }), names(), gist(parameters) || "none");
  return may(operation.right) && h("button", { class: operation.danger && "danger", onclick }, `${operation.verb} all…`);
}

function review({ route, verb, past, noun, effect, danger }, selection, names, filter) {
  const key = requestId();
  const done = { changed: [], skipped: {}, through: 0 };
  // After a failure it goes on where it was, under the same request ids.
  async function apply(ids) {
    for (; done.through < ids.length; done.through += AT_ONCE) {
      const { changed, skipped } = await insist(route, { ids: ids.slice(done.through, done.through + AT_ONCE), request_id: `${key}-${done.through}` });
      done.changed.push(...changed);
      Object.assign(done.skipped, skipped);
      redraw();
    }
  }
  openDialog(`${verb} ${filter ? `all matching ${noun}s` : `this ${noun}`}`, () => {
    const trial = use(`dry run ${key}`, { every: ONCE, load: () => call(route, { ...selection(), dry_run: true }) });
    const finished = actionOf(key)?.state === "done";
    const { changed = [], skipped = {} } = finished ? done : (trial.value ?? {});
    const headline = finished ? `${plural(changed.length, noun)} ${changed.length === 1 ? "was" : "were"} ${past}.` : `Dry run: ${plural(changed.length, noun)} would be ${past}.`;
    const label = `${verb} ${plural(changed.length, noun)}`;
    return h(
      "div.review", {},
      filter && h("p.muted", {}, `Filter: ${filter}`),
      pending(trial) ?? h("p", { role: "status" }, h("strong", {}, headline), !finished && changed.length > 0 && ` ${effect}`),
      changed.length > 0 && h(
        "ul.scrolls", { tabindex: 0 },
        changed.slice(0, LISTED).map((id) => h("li", {}, h("bdi", {}, names.get(id)), h("code.muted", {}, id))),
        changed.length > LISTED && h("li.muted", {}, `and ${count(changed.length - LISTED)} more`),
      ),
      [...Map.groupBy(Object.values(skipped), String)].slice(0, 5).map(([why, all]) => h("p.muted", {}, `${count(all.length)} skipped: ${why}`)),
      progress(key), !finished && done.through > 0 && h("p.muted", {}, `${count(done.changed.length)} ${past} so far.`),
      h(
        "div.buttons", {},
        h("button", { onclick: closeDialog, autofocus: true }, actionOf(key) || (trial.value && !changed.length) ? "Close" : "Cancel"),
        !finished && changed.length > 0 && actionButton(key, verb, () => apply(changed), { text: label, class: danger ? "primary danger" : "primary" }),
      ),
    );
  });
}
