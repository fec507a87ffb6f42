// Signing in, the address bar, the keyboard, and keeping the panels fresh.

import { call, session } from "./api.js";
import { findByName, OpenConversation } from "./conversation.js";
import { drawDocuments } from "./documents.js";
import { $, ask, linkTo, notify, reported, setText } from "./dom.js";
import { drawApprovals, drawConversations, drawFigures, drawInbox, drawTasks } from "./panels.js";
import { Transcript } from "./transcript.js";

const POLL = 2000;
const BREATH = 250;

let current = null;
let listed = [];
let approvals = [];
let pages = 1;
let refreshing = false;
let stale = false;

/** Unlike `decodeURIComponent`, it takes a percent sign that starts no escape for itself. */
const unescaped = (text) => new URLSearchParams(`=${text.replace(/[+&]/g, encodeURIComponent)}`).get("");

async function start() {
  const given = /^#token=(.*)/.exec(location.hash);
  if (given) {
    history.replaceState(null, "", location.pathname);
    session.token = unescaped(given[1]);
  }
  if (!session.token) return showSignIn("");
  if (/[^ -~]/.test(session.token)) return session.onRefused(new Error("A token has only ASCII characters."));
  try {
    const me = await call("me");
    document.body.classList.toggle("read-only", me.read_only);
    document.body.dataset.rights = me.read_only ? "" : me.rights.join(" ");
    setText($("caller"), me.read_only ? `${me.name} (read-only)` : me.name);
  } catch (error) {
    return showSignIn(error.message);
  }
  $("sign-in").hidden = true;
  $("app").hidden = false;
  await refresh();
  const newest = listed.find((each) => !each.parent_id);
  if (newest && !location.hash.startsWith("#/")) history.replaceState(null, "", linkTo(newest.id));
  await route();
}

function showSignIn(problem) {
  leave();
  $("dialog").close();
  $("app").hidden = true;
  $("sign-in").hidden = false;
  setText($("sign-in-error"), problem);
  $("token").focus();
}

function leave() {
  current?.close();
  current = null;
  Transcript.clear();
  for (const id of ["composer", "actions", "state", "parent", "offline"]) $(id).hidden = true;
  for (const id of ["title", "empty"]) setText($(id), "");
  drawInbox([], []);
  drawTasks([]);
  drawApprovals([]);
  drawFigures(null);
  drawDocuments(null, []);
  notify("");
  showDrawer(null);
}

const route = reported(async () => {
  const hash = location.hash;
  leave();
  if (!/^#\/./.test(hash)) return setText($("empty"), "Choose a conversation, or start one with New.");
  const name = unescaped(hash.slice(2));
  const found = await findByName(name);
  if (location.hash !== hash || current) return;
  if (!found) return setText($("empty"), `There is no conversation ${name}.`);
  current = new OpenConversation(found.id, refresh);
  pinned = true;
});

/** The panels are polled, and again after each change in the open conversation, so that a page holds one stream. */
async function refresh() {
  stale = true;
  if (refreshing || $("app").hidden || document.hidden) return;
  [refreshing, stale] = [true, false];
  const open = current;
  try {
    const ofOpen = (listing) => open && call(`${open.path}/${listing}?limit=1000`).catch(unlessGone);
    const [all, waiting, tasks, asking] = await Promise.all([list(), call("approvals?limit=1000"), ofOpen("tasks"), ofOpen("approvals")]);
    [listed, approvals] = [all, waiting.items];
    drawConversations(listed, approvals, current?.id);
    if (open && open === current) {
      drawTasks(tasks, open.id, refresh);
      drawApprovals(asking.items, open.id, refresh);
      await open.explainSilence();
    }
  } catch (error) {
    if (!error.passing) notify(error.message);
  } finally {
    setTimeout(() => {
      refreshing = false;
      if (stale) refresh();
    }, BREATH);
  }
}

function unlessGone(error) {
  if (error.status !== 404) throw error;
  return { items: [] };
}

async function list() {
  const found = [];
  let next = "";
  for (let page = 0; page < pages && next !== null; page++) {
    const answer = await call(`conversations?reverse=true${next && `&after=${next}`}`);
    found.push(...answer.items);
    next = answer.next;
  }
  $("older").hidden = next === null;
  return found;
}

function create() {
  const explanation = "Programs can reach it by its name. A name that is taken opens that conversation.";
  ask({ title: "New conversation", explanation, label: "Name (optional)", verb: "Create" }, async (name) => {
    location.hash = linkTo((await call("conversations", { name: name || null })).id);
  });
}

function showDrawer(name) {
  $("app").dataset.drawer = name ?? "";
  for (const each of ["sidebar", "details"]) $(`show-${each}`).ariaExpanded = each === name;
}

function setTheme(theme) {
  document.documentElement.dataset.theme = theme;
  localStorage.setItem("repertory.theme", theme);
  setText($("theme"), `Theme: ${theme}`);
}

// The transcript follows its end, until the reader scrolls up.
let pinned = true;
let lastTop = 0;
$("scroller").onscroll = ({ target }) => {
  if (target.scrollHeight - target.scrollTop - target.clientHeight < 40) pinned = true;
  else if (target.scrollTop < lastTop) pinned = false;
  lastTop = target.scrollTop;
};
$("scroller").onclick = ({ target }) => {
  if (target.closest("summary, #earlier")) pinned = false;
};
const keepPinned = new ResizeObserver(() => {
  const scroller = $("scroller");
  if (pinned) scroller.scrollTop = scroller.scrollHeight;
  pinned ||= scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 1;
});
for (const node of [$("scroller"), $("scroller").firstElementChild]) keepPinned.observe(node);

session.onRefused = (error) => {
  session.token = null;
  showSignIn(error.message);
};
$("sign-in").onsubmit = (event) => {
  event.preventDefault();
  session.token = $("token").value.trim();
  $("token").value = "";
  start();
};
$("sign-out").onclick = () => {
  session.token = null;
  location.reload();
};
$("composer").onsubmit = (event) => {
  event.preventDefault();
  current.send("steer");
};
$("message").onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  current.send(event.altKey ? "follow_up" : "steer");
};
$("filter").oninput = () => drawConversations(listed, approvals, current?.id);
$("filter").onkeydown = ({ key, target }) => {
  if (key !== "Enter" || !target.value.trim()) return;
  const exact = listed.some((each) => each.name === target.value.trim());
  location.hash = (!exact && $("conversations").querySelector("a")?.hash) || linkTo(target.value.trim());
  target.value = "";
  target.blur();
};
const clicks = {
  "new": create,
  "later": () => current.send("follow_up"),
  "abort": () => current.abort(),
  "retry": () => current.retry(),
  "fork": () => current.fork(),
  "compact": () => current.compact(),
  "reset": () => current.reset(),
  "earlier": () => current.showEarlier(),
  "older": () => refresh(pages++),
  "show-sidebar": () => showDrawer("sidebar"),
  "show-details": () => showDrawer("details"),
  "shade": () => showDrawer(null),
  "theme": () => setTheme({ auto: "dark", dark: "light", light: "auto" }[document.documentElement.dataset.theme]),
};
for (const [id, action] of Object.entries(clicks)) $(id).onclick = action;
$("notice").lastChild.onclick = () => notify("");

function step(by) {
  const links = [...$("conversations").querySelectorAll("a")];
  links[links.findIndex((each) => each.ariaCurrent) + by]?.click();
}

document.onkeydown = (event) => {
  if ($("app").hidden || $("dialog").open || event.ctrlKey || event.metaKey || event.isComposing) return;
  if (event.key === "Escape") {
    showDrawer(null);
    return document.activeElement.blur();
  }
  const typing = event.target.matches("input, textarea");
  const keys = event.altKey
    ? { ArrowDown: () => step(1), ArrowUp: () => step(-1) }
    : !typing && {
        "n": () => document.body.classList.contains("read-only") || create(),
        "m": () => $("message").focus(),
        "/": () => (showDrawer("sidebar"), $("filter").focus()),
      };
  if (!keys[event.key]) return;
  event.preventDefault();
  keys[event.key]();
};
document.onvisibilitychange = () => {
  current?.follow();
  refresh();
};
window.onhashchange = () => (location.hash.startsWith("#token=") ? start() : $("app").hidden || route());

setTheme(localStorage.getItem("repertory.theme") ?? "auto");
setInterval(refresh, POLL);
start();
