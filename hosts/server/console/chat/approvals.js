// The cards of calls that wait for a person. One that is decided stays in its place for a while, and says who decided what.

import { actionButton, actionOf, isTaken, progress } from "../core/actions.js";
import { insist, parse } from "../core/api.js";
import { $, h, memo } from "../core/dom.js";
import { exactly, plainJson, relative, titleOf } from "../core/format.js";
import { redraw } from "../core/frame.js";
import { ONCE, use } from "../core/live.js";
import { linkTo } from "../core/places.js";
import { keep, may, me, memory } from "../core/session.js";
import { moreButton, pill, when } from "../core/widgets.js";

const LINGER = 4000;

/** `query` lists approvals. `home` is the open conversation, whose own need no link. */
export function approvalCards(query, home = null) {
  const { items, next } = query.value ?? { items: [] };
  const cards = (query.cards ??= new Map());
  const waiting = new Set(items.map(({ id }) => id));
  for (const approval of items.toSorted((one, other) => one.requested - other.requested)) {
    if (!cards.has(approval.id)) cards.set(approval.id, { approval });
  }
  const pointedAt = matchMedia("(hover: hover)").matches && $("approvals")?.matches(":hover");
  for (const [id, card] of cards) {
    card.left = waiting.has(id) ? null : (card.left ?? Date.now());
    const pushedOut = next && items.length && id > items.at(-1).id;
    const stale = card.left && Date.now() - card.left > LINGER && !pointedAt && !surprise(id);
    if (card.left && (stale || pushedOut || card.dismissed)) cards.delete(id);
  }
  return h(
    "div#approvals", { class: home && "scrolls" },
    [...cards.values()].map((card) => !card.dismissed && approvalCard(card, home)), moreButton(query),
  );
}

/** What the person must not miss, if their own answer did not count. */
function surprise(id) {
  const { verb, state, result } = actionOf(`approval ${id}`) ?? {};
  if (state === "sending") return `Your ${verb} is still on its way.`;
  const counted = result && result.status !== "conflict" && result.status !== "late" && result.decision.by === me.name;
  return result && !counted && `Your ${verb} came too late, and changed nothing.`;
}

function approvalCard(card, home) {
  const { id, tool, requested, deadline, warning, conversation_id: conversation } = card.approval;
  const key = `approval ${id}`;
  const outcome = actionOf(key)?.result ?? (card.left && use(`approvals/${id}`).value);
  const settled = Boolean(outcome || card.left);
  if (outcome && memory.edits[id]) change(id, null);
  const asked = memo(card.approval, [], () => plainJson(card.approval.arguments, 2));
  const typed = { text: asked, reason: "", ...memory.edits[id] };
  const text = outcome ? (outcome.decision?.arguments ? plainJson(outcome.decision.arguments, 2) : asked) : typed.text;
  const locked = settled || isTaken(key) || !may("approve");
  const info = conversation !== home && use(`conversations/${conversation}`, { every: ONCE }).value;
  const answer = (verb, allow) => async () => {
    const { text: given = asked, reason = "" } = memory.edits[id] ?? {};
    const edited = allow && given !== asked ? { arguments: argumentsIn(given) } : {};
    change(id, { sent: verb });
    try {
      return await insist(`approvals/${id}`, { allow, reason, ...edited });
    } finally {
      change(id, { sent: null });
    }
  };
  const field = (name) => ({ readonly: locked, oninput: ({ target }) => change(id, { [name]: target.value }) });
  const controls = [
    h("input", { "placeholder": "Reason (optional)", "aria-label": "Reason", "value": typed.reason, ...field("reason") }),
    actionButton(key, "Deny", answer("Deny", false)),
    actionButton(key, "Allow", answer("Allow", true), { class: "primary" }),
  ];
  const cutOff = typed.sent && !actionOf(key) && h("span.progress.bad", {}, `${typed.sent} was not confirmed before the page was closed.`);
  return h(
    "section.approval", { "key": id, "class": settled && "settled", "aria-label": `Approval of ${tool}` },
    h(
      "header", {},
      h("h2", {}, h("code", {}, tool), !settled && " needs approval"),
      conversation !== home && h("a", { href: linkTo(conversation) }, h("bdi", {}, info ? titleOf(info) : conversation)),
      text !== asked && pill("edited"),
      text !== asked && !locked && h("button.quiet", { onclick: () => change(id, { text: asked }) }, "Undo"),
      h("small", {}, when(requested), deadline && !settled && h("span", { title: exactly(deadline) }, ` · expires ${relative(deadline)}`)),
    ),
    warning && h("p.warn", {}, warning),
    h("textarea", { "value": text, "aria-label": "Arguments", "spellcheck": "false", "rows": Math.min(10, text.split("\n").length), ...field("text") }),
    (settled || may("approve")) && h("div.buttons", {}, settled ? verdict(card, outcome) : controls),
    !settled && (progress(key) || cutOff),
  );
}

function verdict(card, outcome) {
  const { verdict: state, by, reason } = outcome?.decision ?? {};
  const decided = state === "allowed" || state === "denied";
  const said = decided ? `by ${by ?? "the app"}${reason ? ` (${reason})` : ""}.` : outcome ? "It ended before anybody decided." : "It no longer waits.";
  const dismiss = () => ((card.dismissed = true), redraw());
  return [
    h("p", { role: "status" }, state && pill(state), " ", said, " ", h("strong", {}, surprise(card.approval.id))),
    h("button.quiet.steady", { onclick: dismiss }, "Dismiss"),
  ];
}

function change(id, fields) {
  if (fields) memory.edits[id] = { ...memory.edits[id], ...fields };
  else delete memory.edits[id];
  keep();
  redraw();
}

function argumentsIn(text) {
  let edited;
  try {
    edited = parse(text);
  } catch (error) {
    throw new Error(`The arguments are not JSON, and the call still waits: ${error.message}`);
  }
  if (Object.prototype.toString.call(edited) !== "[object Object]" || JSON.isRawJSON?.(edited)) throw new Error("The arguments must be a JSON object. The call still waits.");
  return edited;
}
