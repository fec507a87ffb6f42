// Tokens and cost, by day, model or a key of the metadata.

import { h } from "../core/dom.js";
import { compact, count, dollars, plainJson, tokensOf } from "../core/format.js";
import { pageLink } from "../core/places.js";
import { pending } from "../core/widgets.js";
import { bucketsOf, chart, NO_USAGE, RANGES, useUsage } from "./chart.js";
import { choice, field, filters, metadataField } from "./filters.js";
import { sheet, table } from "./table.js";

const MOST_ROWS = 500;

export function usagePage({ parameters: { range: chosen, by = "model", key, metadata } }) {
  const range = RANGES[["7d", "90d"].includes(chosen) ? chosen : "30d"];
  const daily = useUsage(range, "day", metadata);
  const buckets = daily.value && bucketsOf(range, daily.value.items);
  const link = ({ since, until }) => pageLink("runs", { period: `${since}-${until}`, metadata });
  return {
    title: "Usage",
    body: sheet(
      "usage",
      filters(
        choice("Time", "range", { "7d": "Last 7 days", "": "Last 30 days", "90d": "Last 90 days" }),
        choice("Group by", "by", { "": "Model", "day": "Day", "metadata": "Metadata" }),
        by === "metadata" && field("Key", "key", "tenant"),
        metadataField(),
      ),
      pending(daily) ?? [
        h(
          "div.charts", {},
          chart({ title: "Cost", tone: "good", buckets, value: (each) => each.usage.cost, format: dollars, link, note: "by day, in UTC", least: 0.002 }),
          chart({ title: "Tokens", buckets, value: (each) => tokensOf(each.usage), format: compact, link, note: "in and out" }),
        ),
        by === "metadata" && !key ? h("p.empty", {}, "Name the key to group by.") : groups(range, by === "metadata" ? `metadata.${key}` : by, metadata),
      ],
    ),
  };
}

function groups(range, by, metadata) {
  const query = useUsage(range, by, metadata);
  if (!query.value?.items.length) return pending(query) ?? h("p.empty", {}, "Nothing was used in this time.");
  const { items } = query.value;
  const dearest = (one, other) => other.usage.cost - one.usage.cost || tokensOf(other.usage) - tokensOf(one.usage);
  const rows = by === "day" ? items.toReversed() : items.toSorted(dearest);
  const sum = (value) => items.reduce((total, each) => total + value(each), 0);
  const usage = Object.fromEntries(Object.keys(NO_USAGE.usage).map((name) => [name, sum((each) => each.usage[name])]));
  const total = { usage, runs: sum((each) => each.runs), failed: sum((each) => each.failed) };
  const nameOf = ({ group }) => (!group ? "Total" : group[by] === null ? h("span.muted", {}, "none, or unknown") : h("bdi", {}, typeof group[by] === "string" ? group[by] : plainJson(group[by])));
  const share = (each) => (usage.cost ? each.usage.cost / usage.cost : tokensOf(each.usage) / (tokensOf(usage) || 1));
  const figure = (title, value) => [title, (each) => count(value(each)), "number"];
  const columns = [
    [{ day: "Day", model: "Model" }[by] ?? by.slice("metadata.".length), nameOf, "name"],
    ["Share", (each) => each.group && h("span.share", { "role": "img", "aria-label": `${Math.round(100 * share(each))}%`, "vars": { length: share(each) } }), "wide"],
    ...(by === "model" ? [] : [figure("Runs", (each) => each.runs), figure("Failed", (each) => each.failed)]),
    figure("Responses", (each) => each.usage.turns),
    figure("Tokens in", (each) => each.usage.input_tokens),
    figure("From cache", (each) => each.usage.cache_read_tokens),
    figure("Tokens out", (each) => each.usage.output_tokens),
    ["Cost", (each) => dollars(each.usage.cost), "number"],
  ];
  return [
    table(columns, rows.slice(0, MOST_ROWS), (each) => plainJson(each.group), total),
    rows.length > MOST_ROWS && h("p.empty", {}, `The total includes ${count(rows.length - MOST_ROWS)} smaller groups.`),
  ];
}
