// What needs a person now, and how runs, failures and cost have gone.

import { h } from "../core/dom.js";
import { age, compact, count, dollars, tokensOf } from "../core/format.js";
import { SELDOM, use } from "../core/live.js";
import { pageLink } from "../core/places.js";
import { hasUsage, oversees } from "../core/session.js";
import { pending } from "../core/widgets.js";
import { bucketsOf, chart, RANGES, useUsage } from "./chart.js";
import { useFiltered } from "./filters.js";
import { RUN_COLUMNS } from "./runs.js";
import { listing, sheet } from "./table.js";

export function overviewPage({ parameters }) {
  const offered = oversees() ? ["24h", "7d", "30d"] : ["7d", "30d"]; // Hours are counted only for the whole store.
  const chosen = offered.includes(parameters.range) ? parameters.range : offered[0];
  const ranges = offered.map((range) => h("a", { "href": pageLink("overview", { range }), "aria-current": range === chosen }, RANGES[range].label));
  return {
    title: "Overview",
    actions: hasUsage() && h("nav.switch", { "aria-label": "Range" }, ranges),
    body: sheet("overview", attention(), hasUsage() && charts(RANGES[chosen]), runs("Latest failures", "failed", "No run has failed."), runs("Live runs", "live", "Nothing is running.")),
  };
}

function attention() {
  if (!oversees()) {
    const waiting = use("approvals/count").value;
    return waiting && h("div.tiles", {}, tile("Approvals", waiting.count, "warn", "#approvals", "waiting"));
  }
  const query = use("health", { every: SELDOM });
  const health = query.value;
  const blockedAre = health?.blocked > 0 && useFiltered("runs", { status: "blocked" }, 1).value?.items.length === 0 ? "tasks" : "runs";
  return pending(query) ?? h(
    "div.tiles", {},
    tile("Failed runs", health.failed_runs, "bad", pageLink("runs", { status: "failed", period: "24h" }), "in 24 h, not retried"),
    tile("Failed tasks", health.failed_tasks, "bad", pageLink("tasks", { status: "failed", period: "24h" }), "in 24 h, not retried"),
    tile("Dead letters", health.dead_letters, "bad", "#dead-letters", "to resend or drop"),
    tile("Blocked", health.blocked, "bad", pageLink(blockedAre, { status: "blocked" }), "their code is missing"),
    tile("Stalled", health.stalled, "warn", pageLink("runs", { status: "failed" }), "queued behind a failure"),
    tile("Approvals", health.approvals, "warn", "#approvals", health.oldest_approval ? `the oldest for ${age(health.oldest_approval)}` : "waiting"),
  );
}

const tile = (title, number, tone, href, note) => h("a.tile", { href, class: number > 0 && tone }, h("span", {}, title), h("strong", {}, count(number)), h("small", {}, note));

function charts(range) {
  const query = useUsage(range, range.by);
  if (!query.value) return pending(query);
  const buckets = bucketsOf(range, query.value.items);
  const sum = (value) => buckets.reduce((total, each) => total + value(each), 0);
  const [ended, failed] = [sum((each) => each.runs), sum((each) => each.failed)];
  const link = (status) => ({ since, until }) => pageLink("runs", { status, period: `${since}-${until}` });
  const share = ended > 0 && `${(failed / ended).toLocaleString([], { style: "percent", maximumFractionDigits: 1 })} of runs`;
  return h(
    "div.charts", {},
    chart({ title: "Runs", buckets, value: (each) => each.runs, format: count, link: link(), note: range.by === "day" ? "by day, in UTC" : "by hour" }),
    chart({ title: "Failures", tone: "bad", buckets, value: (each) => each.failed, format: count, link: link("failed"), note: share }),
    chart({ title: "Cost", tone: "good", buckets, value: (each) => each.usage.cost, format: dollars, link: link(), note: `${compact(sum((each) => tokensOf(each.usage)))} tokens`, least: 0.002 }),
  );
}

function runs(title, status, none) {
  const { value, error } = useFiltered("runs", { status }, 5);
  return h("section", { "aria-label": title }, h("header", {}, h("h2", {}, title), h("a", { href: pageLink("runs", { status }) }, "See all")), listing({ value, error }, RUN_COLUMNS, none));
}
