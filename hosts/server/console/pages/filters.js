// Filters live in the address, so that a link shows a colleague the same list.

import { parse, withQuery } from "../core/api.js";
import { h } from "../core/dom.js";
import { exactly, now } from "../core/format.js";
import { SELDOM, usePages } from "../core/live.js";
import { here, pageLink, withParameters } from "../core/places.js";

const PERIODS = { "1h": ["Last hour", 3600], "24h": ["Last 24 hours", 86400], "7d": ["Last 7 days", 7 * 86400], "30d": ["Last 30 days", 30 * 86400] };

const change = (name) => ({ target }) => void (location.hash = withParameters({ [name]: target.value.trim() }));
const labelled = (label, field) => h("label", {}, h("span", {}, label), field);

/** `options` maps each value to its label. */
export function choice(label, name, options) {
  const chosen = here().parameters[name] ?? "";
  const all = Object.hasOwn(options, chosen) ? options : { ...options, [chosen]: chosen };
  return labelled(label, h("select", { initial: chosen, onchange: change(name) }, Object.entries(all).map(([value, text]) => h("option", { key: value || " ", initial: value }, text))));
}

export const statuses = (...names) => choice("Status", "status", { "": "Any", ...Object.fromEntries(names.map((name) => [name, name])) });

export function field(label, name, placeholder, suggestions = []) {
  const input = h("input", { initial: here().parameters[name] ?? "", placeholder, autocomplete: "off", list: suggestions.length ? `${name}-list` : null, onchange: change(name) });
  return [labelled(label, input), suggestions.length > 0 && h("datalist", { id: `${name}-list` }, suggestions.map((each) => h("option", {}, each)))];
}

export const metadataField = () => field("Metadata", "metadata", "tenant=acme");

/** A period is one of the usual ones, or two times with a dash between them. */
export function period() {
  const { period: chosen = "" } = here().parameters;
  const span = /^\d+-\d+$/.test(chosen) && { [chosen]: `From ${chosen.split("-").map((each) => exactly(Number(each))).join(" to ")}` };
  return choice("Time", "period", { "": "Any", ...Object.fromEntries(Object.entries(PERIODS).map(([name, [label]]) => [name, label])), ...span });
}

export function filters(...fields) {
  const { page, parameters } = here();
  const clear = Object.keys(parameters).length > 0 && h("a", { href: pageLink(page) }, "Clear");
  return h("form.filters", { "aria-label": "Filters", "onsubmit": (event) => event.preventDefault() }, fields, clear);
}

/** The address's parameters as the server takes them. It refuses those that it does not know. */
export function filterOf({ period: span, metadata, ...rest }) {
  const filter = { ...rest, ...(metadata && { metadata: metadataIn(metadata) }) };
  if (!span) return filter;
  if (Object.hasOwn(PERIODS, span)) return { ...filter, since: Math.floor(now() - PERIODS[span][1]) };
  if (!/^\d+-\d+$/.test(span)) throw new Error(`There is no period ${span}. Choose one under Time.`);
  const [since, until] = span.split("-").map(Number);
  return { ...filter, since, until };
}

/** `tenant=acme, plan=pro`, whose values are strings, or a JSON object. */
function metadataIn(text) {
  const unfit = new Error('Write metadata as tenant=acme, plan=pro, or as JSON, such as {"user": 42}.');
  if (text.startsWith("{")) {
    try {
      return parse(text);
    } catch {
      throw unfit;
    }
  }
  const pairs = text.split(",").filter((each) => each.trim()).map((each) => /^([^=:]+)[=:](.+)$/s.exec(each.trim()));
  if (pairs.includes(null)) throw unfit;
  return Object.fromEntries(pairs.map(([, name, value]) => [name.trim(), value.trim().replace(/^"(.*)"$/s, "$1")]));
}

export function filteredPath(route, parameters) {
  const { metadata, ...rest } = filterOf(parameters);
  return withQuery(route, { ...rest, metadata: metadata && JSON.stringify(metadata) });
}

export const useFiltered = (route, parameters, size = 50) =>
  usePages(`${withQuery(route, parameters)} ${size}`, { size, every: SELDOM, path: () => filteredPath(route, parameters) });
