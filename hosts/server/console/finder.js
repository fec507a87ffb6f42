// The sidebar's conversations: by activity, or those that a search of the whole store finds.

import { create, findByName } from "./chat/commands.js";
import { stream } from "./chat/conversation.js";
import { draftOf, unsentIn } from "./chat/outbox.js";
import { stateOf } from "./chat/standing.js";
import { call, pause, withQuery } from "./core/api.js";
import { $, h } from "./core/dom.js";
import { age, exactly, now, titleOf } from "./core/format.js";
import { drawNow, redraw } from "./core/frame.js";
import { ONCE, use, usePages } from "./core/live.js";
import { notify } from "./core/notice.js";
import { linkTo } from "./core/places.js";
import { may } from "./core/session.js";
import { moreButton, pending, toneOf } from "./core/widgets.js";

const HITS = 20;

let typed = "";

/** `asking` has the number of approvals that wait in each conversation. */
export function finder(asking) {
  const oninput = ({ target }) => ((typed = target.value), redraw());
  const row = (info, depth = 0) => conversationRow(info, depth, asking[info.id]);
  return h(
    "section#finder", { "aria-label": "Conversations", "onkeydown": arrows },
    h("header", {}, h("h2", {}, "Conversations"), may() && h("button#new", { title: "New conversation (n)", onclick: create }, "New")),
    h("form", { role: "search", onsubmit: openExact }, h("input#search", { "type": "search", "aria-label": "Search", "placeholder": "Search names and text", "autocomplete": "off", "maxlength": 1000, "value": typed, oninput })),
    h("div#conversations.scrolls", {}, typed.trim() ? found(typed.trim(), row) : active(row)),
  );
}

/** Subagents are listed below their parent while it, or one of them, is open. */
function active(row) {
  const query = usePages("activity");
  const line = [];
  for (let info = stream?.view?.conversation; info; info = info.parent_id && use(`conversations/${info.parent_id}`).value) line.unshift(info);
  const withOpen = (infos, open) => (!open ? infos : infos.some(({ id }) => id === open.id) ? infos.map((each) => (each.id === open.id ? open : each)) : [open, ...infos]);
  function family(info, depth) {
    if (line[depth]?.id !== info.id) return [row(info, depth)];
    const children = use(`conversations?parent=${info.id}&reverse=true&limit=50`).value?.items.toReversed() ?? [];
    return [row(info, depth), ...withOpen(children, line[depth + 1]).flatMap((each) => family(each, depth + 1))];
  }
  const latest = query.value?.items.toSorted((one, other) => other.updated - one.updated) ?? [];
  const roots = withOpen(latest, !line[0]?.parent_id && line[0]);
  return [
    h("ul", {}, roots.flatMap((info) => family(info, 0))),
    pending(query) ?? (!roots.length && !query.value.next && h("p.empty", {}, "None yet.")),
    moreButton(query, "Show older"),
  ];
}

function found(text, row) {
  const exact = use(`exactly ${text}`, { every: ONCE, load: () => pause(150).then(() => findByName(text)) }).value;
  return [hits("By name", "names", text, row, exact), hits("By text", "text", text, row)];
}

function hits(title, within, text, row, exact) {
  const path = withQuery("search", { query: text, within, limit: HITS });
  // The server looks for about a second at a time, so hits are shown as they come.
  async function load(query) {
    await pause(150);
    query.wanted ??= HITS;
    while (!query.dropped && query.value?.next !== null && (query.value?.items.length ?? 0) < query.wanted) {
      const page = await call(withQuery(path, { after: query.value?.next }));
      query.value = { items: [...(query.value?.items ?? []), ...page.items], next: page.next };
      redraw();
    }
    return query.value;
  }
  const query = use(path, { every: ONCE, load });
  query.more = () => Object.assign(query, { wanted: query.value.items.length + HITS }).hurry();
  const items = [exact, ...(query.value?.items ?? []).filter(({ id }) => id !== exact?.id)].filter(Boolean);
  const status = query.busy ? h("p.empty", {}, "Searching…") : (pending(query) ?? (moreButton(query) || (!items.length && h("p.empty", {}, "None."))));
  return h("section", { "aria-label": title }, h("h3", {}, title), h("ul", {}, items.map((info) => row(info))), status);
}

function conversationRow(info, depth, approvals) {
  const state = unsentIn(info.id) ?? stateOf(info, approvals);
  const current = info.id === stream?.id;
  const note = state === "not sent" ? state : draftOf(info.id) && !current ? "draft" : now() - info.updated < 60 ? "now" : age(info.updated);
  return h(
    "li", { key: info.id },
    h(
      "a", { "href": linkTo(info.id, info.entry_id), "aria-current": current ? "page" : null, "vars": { depth } },
      h("span.dot", { "class": toneOf(state), "role": "img", "title": state, "aria-label": state }),
      h("bdi", {}, titleOf(info)),
      h("time", { title: exactly(info.updated) }, note),
      info.excerpt && h("small", { dir: "auto" }, info.excerpt),
    ),
  );
}

/** Enter opens only the conversation of exactly that name. Otherwise it moves on to the hits. */
async function openExact(event) {
  event.preventDefault();
  const text = typed.trim();
  const info = text && (await findByName(text).catch((error) => notify(error.message)));
  if (typed.trim() !== text) return;
  if (!info) return $("conversations").querySelector("a")?.focus();
  typed = "";
  $("search").blur();
  location.hash = linkTo(info.id);
  drawNow();
}

function arrows(event) {
  const by = !event.altKey && { ArrowDown: 1, ArrowUp: -1 }[event.key];
  if (!by) return;
  event.preventDefault();
  const stops = [$("search"), ...$("conversations").querySelectorAll("a")];
  stops[stops.indexOf(document.activeElement) + by]?.focus();
}

export function stepThroughConversations(by) {
  const links = [...$("conversations").querySelectorAll("a")];
  links[links.findIndex((each) => each.ariaCurrent) + by]?.click();
}
