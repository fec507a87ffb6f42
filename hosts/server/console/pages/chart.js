// Usage in buckets of time, and bars to draw them.

import { call } from "../core/api.js";
import { h } from "../core/dom.js";
import { now } from "../core/format.js";
import { use } from "../core/live.js";
import { filteredPath } from "./filters.js";

export const RANGES = {
  "24h": { label: "24 hours", by: "hour", size: 3600, buckets: 24 },
  "7d": { label: "7 days", by: "day", size: 86400, buckets: 7 },
  "30d": { label: "30 days", by: "day", size: 86400, buckets: 30 },
  "90d": { label: "90 days", by: "day", size: 86400, buckets: 90 },
};
const HOUR = new Intl.DateTimeFormat([], { hour: "numeric", minute: "2-digit" });
const DAY = new Intl.DateTimeFormat([], { month: "short", day: "numeric", timeZone: "UTC" });

export const NO_USAGE = { usage: { input_tokens: 0, output_tokens: 0, cache_read_tokens: 0, cost: 0, turns: 0 }, runs: 0, failed: 0 };

/** The start of a range, whose last bucket is the present one. */
const startOf = ({ size, buckets }) => (Math.floor(now() / size) - buckets + 1) * size;

export function useUsage(range, by, metadata) {
  const since = startOf(range);
  return use(`usage ${since} ${by} ${metadata}`, { every: 15_000, load: async () => call(filteredPath("usage", { by, since, metadata })) });
}

/** Every bucket of the range, also those in which nothing happened. */
export function bucketsOf(range, items) {
  const found = new Map(items.map((item) => [Date.parse(item.group[range.by]) / 1000, item]));
  return Array.from({ length: range.buckets }, (_, index) => {
    const since = startOf(range) + index * range.size;
    return { ...NO_USAGE, ...found.get(since), since, until: since + range.size, label: (range.by === "hour" ? HOUR : DAY).format(since * 1000) };
  });
}

/** The least of 2, 4, 6, 8 and 10 times a power of ten that is no less, so that half of it is round too. */
function ceiling(value) {
  const power = 10 ** Math.floor(Math.log10(value));
  return [1, 2, 4, 6, 8, 10].map((each) => each * power).find((each) => each >= value * 0.999999);
}

/** `value(bucket)` is a bar's height, and `link(bucket)` where it leads. The arrow keys go from bar to bar. */
export function chart({ title, tone, buckets, value, format, link, note, least = 2 }) {
  const values = buckets.map(value);
  const top = ceiling(Math.max(...values, least));
  function onkeydown(event) {
    const next = { ArrowLeft: event.target.previousSibling, ArrowRight: event.target.nextSibling }[event.key];
    next?.focus();
  }
  const bar = (bucket, index) => {
    const said = `${bucket.label}: ${format(values[index])}`;
    const looks = { "key": String(bucket.since), "class": index >= buckets.length / 2 && "late", "vars": { height: values[index] / top } };
    return h("a", { ...looks, "href": link(bucket), "aria-label": said, "data-said": said, "tabindex": index === buckets.length - 1 ? 0 : -1 }, values[index] > 0 && h("span"));
  };
  return h(
    "figure.chart", { "class": tone, "aria-label": title },
    h("figcaption", {}, h("span", {}, title), h("strong", {}, format(values.reduce((sum, each) => sum + each, 0))), h("small", {}, note)),
    h("div.scale", { "aria-hidden": true }, [top, top / 2, 0].map((each) => h("span", {}, format(each)))),
    h("div.bars", { onkeydown }, buckets.map(bar)),
    h("div.ticks", { "aria-hidden": true }, [0, buckets.length >> 1, -1].map((index) => h("span", {}, buckets.at(index).label))),
  );
}
