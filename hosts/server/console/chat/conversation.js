// The page of one conversation.

import { actionButton, progress } from "../core/actions.js";
import { $, h } from "../core/dom.js";
import { titleOf } from "../core/format.js";
import { afterDraw, drawNow } from "../core/frame.js";
import { ONCE, use, usePages } from "../core/live.js";
import { forgetTrees } from "../core/markdown.js";
import { notify } from "../core/notice.js";
import { linkTo } from "../core/places.js";
import { may } from "../core/session.js";
import { pill } from "../core/widgets.js";
import { approvalCards } from "./approvals.js";
import { compact, findByName, fork, reset } from "./commands.js";
import { composer } from "./composer.js";
import { details, MOST_TASKS } from "./details.js";
import { draftOf, inbox } from "./outbox.js";
import { standing } from "./standing.js";
import { Stream } from "./stream.js";
import { transcript } from "./transcript.js";

const MOST_PAGES_BACK = 20;

/** The open conversation's, or null. */
export let stream = null;
let drawn = false;
let pinned = true;

function open(id) {
  stream?.close();
  forgetTrees();
  [stream, pinned] = [id && new Stream(id), true];
}

afterDraw.push(() => {
  if (stream && !drawn) open(null);
  drawn = false;
});
document.addEventListener("visibilitychange", () => stream?.follow());

export function conversationPage({ id: name, parameters: { entry } }) {
  let id = /^c\d+_[1-9a-f][0-9a-f]+$/.test(name) && name;
  if (!id) {
    // Until there is one of that name, it goes on looking.
    const { value, error } = use(`name ${name}`, { load: async (query) => ({ id: query.value?.id ?? (await findByName(name))?.id }) });
    id = value?.id;
    if (!id) return { title: name, body: h("p#empty", {}, value && !error ? `There is no conversation ${name}.` : waiting(error)) };
  }
  if (stream?.id !== id) open(id);
  drawn = true;
  if (stream.view && entry) use(`${stream.key} ${entry}`, { every: ONCE, load: () => reveal(stream, entry) });
  return stream.view ? opened(stream, entry) : unopened(stream, name);
}

const waiting = (error) => (!error ? "Loading…" : error.passing ? "It will open as soon as the server is back." : error.message);

function unopened({ id, refused, away, title }, name) {
  const gone = refused?.status === 404;
  const why = gone ? (title ? "This conversation was deleted." : "There is no such conversation. It may have been deleted.") : waiting(refused ?? away);
  const typed = may() && (!refused || draftOf(id)) && composer(stream, pin);
  return {
    title: (gone && title) || name,
    heading: gone && title && h("span#state", { role: "status" }, pill("deleted")),
    body: [h("div#scroller", { key: `${id} unopened` }, h("p#empty", {}, why)), dock(id, null, null, inbox(id, null), typed)],
  };
}

const dock = (id, ...parts) => h("div#dock.column", { key: `${id} dock` }, parts);

function opened({ id, path, view, entries, earlier, away }, found) {
  const info = view.conversation;
  const tasks = use(`${path}/tasks?limit=${MOST_TASKS}`).value;
  const approvals = usePages(`${path}/approvals`, { size: 25 });
  const asking = approvals.value?.items.length;
  const { state, banner } = standing(stream, tasks?.items ?? [], asking);
  const command = (label, work) => h("button.quiet", { onclick: () => work(path) }, label);
  const paging = `${stream.key} before ${entries[0]?.id}`;
  stream.title = titleOf(info);
  return {
    title: stream.title,
    above: info.parent_id && h("a", { href: linkTo(info.parent_id) }, "Parent"),
    heading: h("span#state", { role: "status" }, pill(away ? "reconnecting" : state)),
    actions: may() && [command("Fork", fork), command("Compact", compact), command("Reset", reset)],
    aside: details(stream, tasks),
    body: [
      h(
        "div#scroller.scrolls", { "key": id, "tabindex": 0, "role": "region", "aria-label": "Transcript", "mounted": followEnd },
        h(
          "div.column", {},
          earlier && h("div.more", {}, actionButton(paging, "Show earlier entries", showEarlier, { key: "earlier", class: "quiet" }), progress(paging)),
          transcript(stream, found, (entry) => fork(path, entry)),
          !entries.length && h("p#empty", {}, "Nothing has been said yet."),
        ),
      ),
      dock(id, asking > 1 && h("p#asking", {}, `${approvals.value.next ? "More than " : ""}${asking} calls wait for approval.`), approvalCards(approvals, id), banner, inbox(id, view.inbox), may() && composer(stream, pin)),
    ],
  };
}

async function showEarlier() {
  const [scroller, first] = [$("scroller"), $("entries").firstChild];
  pinned = false;
  await stream.loadEarlier();
  const top = first.getBoundingClientRect().top;
  drawNow();
  scroller.scrollTop += first.getBoundingClientRect().top - top;
}

/** Goes back to the entry that a search has found. */
async function reveal(from, entry) {
  for (let pages = 0; from.earlier && from.entries[0].id > entry; pages++) {
    if (pages === MOST_PAGES_BACK) return notify("The words were said further back. Show earlier entries to reach them.");
    await from.loadEarlier();
  }
  if (from !== stream) return;
  pinned = false;
  drawNow();
  document.querySelector(".found")?.scrollIntoView({ block: "center" });
}

function pin() {
  pinned = true;
  $("scroller").scrollTop = $("scroller").scrollHeight;
}

/** The transcript follows its end, until the reader scrolls up or unfolds something. */
function followEnd(scroller) {
  const below = () => scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight;
  let lastTop = 0;
  scroller.addEventListener("scroll", () => {
    if (below() < 40) pinned = true;
    else if (scroller.scrollTop < lastTop) pinned = false;
    lastTop = scroller.scrollTop;
  });
  scroller.addEventListener("click", ({ target }) => (pinned &&= !target.closest("summary, [aria-pressed]")));
  const observer = new ResizeObserver(() => {
    if (!scroller.isConnected) return observer.disconnect();
    if (pinned) scroller.scrollTop = scroller.scrollHeight;
    pinned ||= below() < 1;
  });
  for (const node of [scroller, scroller.firstElementChild]) observer.observe(node);
}
