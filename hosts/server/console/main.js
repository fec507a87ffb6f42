// Signing in, the frame around each page, and the keyboard.

import { create } from "./chat/commands.js";
import { conversationPage, stream } from "./chat/conversation.js";
import { resumeSending } from "./chat/outbox.js";
import { call } from "./core/api.js";
import { closeDialog, dialog, hasDialog } from "./core/dialog.js";
import { $, h } from "./core/dom.js";
import { drawNow, redraw, show } from "./core/frame.js";
import { outage, refresh, SELDOM, use } from "./core/live.js";
import { notice } from "./core/notice.js";
import { here } from "./core/places.js";
import { may, me, recognize, refusal, refuse, signIn, signOut, token } from "./core/session.js";
import { pending } from "./core/widgets.js";
import { stepThroughConversations } from "./finder.js";
import { PAGES } from "./pages/index.js";
import { sidebar } from "./sidebar.js";

let drawer = null;
let shown = null;

const logo = () => h("img", { src: "icon.svg", alt: "", width: 44, height: 44 });

function signInForm() {
  const onsubmit = (event) => (event.preventDefault(), signIn($("token").value.trim()));
  return h(
    "form#sign-in", { onsubmit }, logo(), h("h1", {}, "Repertory"),
    h("p.muted", {}, "Enter the server's token. It is ", h("code", {}, "REPERTORY_TOKEN"), ", or was printed when the server started."),
    h("input#token", { "type": "password", "aria-label": "Token", "placeholder": "Token", "autocomplete": "off", "required": true, "mounted": (node) => node.focus() }),
    h("button.primary", {}, "Sign in"),
    h("p#sign-in-error.bad", { role: "alert" }, refusal),
  );
}

async function identify() {
  const first = !me;
  recognize(await call("me"));
  if (first) resumeSending();
}

/** A page gives its `title` and `body`, and may give what stands `above` it, a `heading`, `actions` and an `aside`. */
function pageAt(place) {
  const draw = place.page === "conversation" ? conversationPage : Object.hasOwn(PAGES, place.page) && PAGES[place.page].draw;
  try {
    return draw ? draw(place) : { title: "No such page", body: h("p#empty", {}, "Choose a page or a conversation in the sidebar.") };
  } catch (error) {
    reportError(error); // One odd record must not leave the last drawing standing, as if it were true.
    return { title: "This page cannot be drawn", body: h("p#empty", {}, String(error)) };
  }
}

function app() {
  const caller = use("me", { every: SELDOM, load: identify });
  if (!me) return h("div#sign-in", {}, logo(), pending(caller), caller.error && h("button", { onclick: signOut }, "Use another token"));
  const place = here();
  const page = pageAt(place);
  const away = stream?.away ?? outage();
  const opener = (name, label, text) => h(`button#show-${name}.quiet`, { "aria-label": label, "aria-expanded": drawer === name, "onclick": () => showDrawer(name) }, text);
  shown = `${place.page}/${place.id}`;
  document.title = `${page.title} · Repertory`;
  return [
    h(
      "div#app", { "data-drawer": drawer, "class": page.aside && "with-aside" },
      h("button#skip", { onclick: () => $("title").focus() }, "Skip to the page"),
      sidebar(place.page),
      h(
        "main", {},
        h(
          "header", {}, opener("sidebar", "Menu", "☰"), page.above && h("span#above", {}, page.above, " /"),
          h("h1#title", { tabindex: -1, dir: "auto" }, page.title), page.heading,
          h("div#actions", {}, page.actions), page.aside && opener("details", "Details", "Details"),
        ),
        away && h("p#offline", { role: "status" }, `${away.message} What is shown may be out of date. Trying again…`),
        page.body,
      ),
      page.aside,
      h("div#shade", { onclick: () => showDrawer(null) }),
    ),
    dialog(),
    notice(),
  ];
}

function showDrawer(name) {
  const opener = $(`show-${drawer}`);
  drawer = name;
  drawNow();
  (name ? $(name) : opener)?.focus();
}

const KEYS = {
  "n": () => may() && create(),
  "m": () => $("message")?.focus(),
  "/": () => ($("search").checkVisibility() || showDrawer("sidebar"), $("search").focus()),
};
const ALT_KEYS = { ArrowDown: () => stepThroughConversations(1), ArrowUp: () => stepThroughConversations(-1) };

addEventListener("keydown", (event) => {
  if (!me || hasDialog() || event.ctrlKey || event.metaKey || event.isComposing) return;
  if (event.key === "Escape") return drawer ? showDrawer(null) : document.activeElement.blur();
  const action = event.altKey ? ALT_KEYS[event.key] : !event.target.matches("input, textarea, select") && KEYS[event.key];
  if (!action) return;
  event.preventDefault();
  action();
});
addEventListener("click", ({ target }) => drawer && target.closest("a") && showDrawer(null));
addEventListener("hashchange", () => {
  if (location.hash.startsWith("#token=")) return location.reload();
  const before = shown;
  if (hasDialog()) closeDialog();
  drawer = null;
  drawNow();
  if (shown !== before && document.activeElement !== $("message")) $("title")?.focus();
});
document.addEventListener("visibilitychange", () => refresh());
setInterval(redraw, 1000); // Times pass.

if (/[^ -~]/.test(token ?? "")) refuse("A token has only ASCII characters.");
else show(token ? app : signInForm);
