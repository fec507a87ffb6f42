// The frame of a page, and its tables.

import { h } from "../core/dom.js";
import { moreButton, pending } from "../core/widgets.js";

export const sheet = (key, ...parts) => h("div#sheet.scrolls", { key, tabindex: -1 }, h("div", {}, parts));

/** Each column is `[title, cell(item), class]`. On a phone a row becomes a card, whose cells carry their titles. */
export function table(columns, items, keyOf, footer) {
  const row = (item, key) => h("tr", { key }, columns.map(([title, cell, kind]) => h("td", { "class": kind, "data-title": title }, cell(item))));
  return h(
    "table.grid", {},
    h("thead", {}, h("tr", {}, columns.map(([title, , kind]) => h("th", { class: kind, scope: "col" }, title)))),
    h("tbody", {}, items.map((item) => row(item, keyOf(item)))),
    footer && h("tfoot", {}, row(footer)),
  );
}

/** A table of a query's pages, or what stands in for it. */
export function listing(query, columns, none, keyOf = (item) => item.id) {
  const { items, next } = query.value ?? {};
  const empty = h("p.empty", {}, next ? "None among those that were looked at so far." : none);
  return [pending(query) ?? (items.length ? table(columns, items, keyOf) : empty), query.more && moreButton(query)];
}
