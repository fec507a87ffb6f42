// Small parts that several pages share.

import { h } from "./dom.js";
import { exactly, relative, words } from "./format.js";
import { redraw } from "./frame.js";
import { notify } from "./notice.js";

const TONES = {
  good: ["done", "active", "allowed"],
  busy: ["running", "working", "busy", "with a subagent", "sending"],
  warn: ["waiting", "needs approval", "paused", "edited", "cut off", "reconnecting"],
  bad: ["failed", "blocked", "aborting", "denied", "expired", "not sent", "deleted"],
};

export const toneOf = (state) => Object.keys(TONES).find((tone) => TONES[tone].includes(state));
export const pill = (state, tone = toneOf(state)) => h("span.pill", { class: tone }, words(state));
export const when = (time) => (time ? h("time", { title: exactly(time) }, relative(time)) : h("span.muted", {}, "unknown"));

/** Those of the pairs that have a value. */
export const facts = (selector, pairs) =>
  h(selector, {}, Object.entries(pairs).map(([name, value]) => value && h("div", { key: name }, h("dt", {}, name), h("dd", {}, value))));

/** What stands in for a query's answer while there is none. */
export function pending(query) {
  if (query.value) return null;
  if (query.error && !query.error.passing) return h("p.empty.bad", { role: "alert" }, query.error.message);
  return h("p.empty", {}, query.error ? "Waiting for the server…" : "Loading…");
}

export const moreButton = (query, text = "Show more") => query.value?.next && h("button.quiet.more", { onclick: query.more }, text);

export let copied = null;

export function copyButton(text) {
  async function onclick() {
    // A page that came over plain HTTP from another machine has no clipboard.
    if (!(await navigator.clipboard?.writeText(text).then(() => true, () => false))) {
      return notify("The browser does not let this page copy. Select the text instead.");
    }
    copied = text;
    redraw();
    setTimeout(() => ((copied = null), redraw()), 1500);
  }
  return h("button.quiet", { type: "button", onclick }, copied === text ? "Copied" : "Copy");
}

/** Text as it is, under a label. */
export const verbatim = (label, text) => text && h("figure.verbatim", {}, h("figcaption", {}, label, copyButton(text)), h("pre", { tabindex: 0 }, text));

/** What was raised stands at its end, so that is shown first. */
export function traceback(text) {
  const raised = text?.trimEnd().split("\n").findLast((line) => /^\S/.test(line));
  return text && h(
    "figure.verbatim.traceback", {}, h("figcaption", {}, "Traceback", copyButton(text)), h("p.bad", {}, raised?.slice(0, 500)),
    h("pre", { tabindex: 0, mounted: (node) => (node.scrollTop = node.scrollHeight) }, text),
  );
}

const unfolded = new Map();

/** `body()` is drawn, and so asks the server, only while it is unfolded. */
export function fold(selector, key, summary, body, open = false) {
  const ontoggle = ({ target }) => (unfolded.set(key, target.open), redraw());
  open = unfolded.get(key) ?? open;
  return h(selector, { key, open, ontoggle }, h("summary", {}, summary), open && body());
}
