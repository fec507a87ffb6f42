// The open conversation's documents. Its view tells only their revisions, and an unfolded one is fetched as it changes.

import { h, memo } from "../core/dom.js";
import { count, plainJson } from "../core/format.js";
import { ONCE, use } from "../core/live.js";
import { fold } from "../core/widgets.js";

const MOST_DOCUMENTS = 100;
const MOST_VALUES = 1000;
const UNFOLDED = 3;

export function documents(path, all) {
  const shown = all.slice(0, MOST_DOCUMENTS);
  // A name like "subagents.roster" is an extension's bookkeeping.
  const unfolded = shown.filter(({ id }) => !id.includes(".")).slice(0, UNFOLDED);
  function card(each) {
    const route = `${path}/documents/${encodeURIComponent(each.id)}`;
    function body() {
      const { value: answer, error } = use(route, { every: ONCE, version: each.revision });
      return h("div", {}, answer ? memo(answer, [], () => outline(answer.value, { left: MOST_VALUES })) : (error?.message ?? "…"));
    }
    return fold("details", route, h("code", {}, each.id), body, unfolded.includes(each));
  }
  return shown.length > 0 && h("section#documents", {}, h("h2", {}, "Documents"), shown.map(card));
}

/** JSON as nested lists, which read better than its source in a narrow column. */
function outline(value, budget) {
  if (typeof value === "string" && value) return h("bdi", {}, value);
  const pairs = value && typeof value === "object" && !JSON.isRawJSON?.(value) ? Object.entries(value) : [];
  if (!pairs.length) return h("code", {}, plainJson(value));
  const [ordered, items] = [Array.isArray(value), []];
  for (const [index, [key, inner]] of pairs.entries()) {
    if (budget.left-- <= 0) {
      items.push(h("li.muted", {}, `and ${count(pairs.length - index)} more`));
      break;
    }
    items.push(h("li", {}, !ordered && h("bdi.muted", {}, `${key} `), outline(inner, budget)));
  }
  return h(ordered ? "ol" : "ul", {}, items);
}
