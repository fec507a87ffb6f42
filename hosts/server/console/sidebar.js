// The way to each page and conversation.

import { h } from "./core/dom.js";
import { count } from "./core/format.js";
import { redraw } from "./core/frame.js";
import { use } from "./core/live.js";
import { me, signOut } from "./core/session.js";
import { finder } from "./finder.js";
import { PAGES } from "./pages/index.js";

const THEMES = { auto: "dark", dark: "light", light: "auto" };

function setTheme(theme) {
  document.documentElement.dataset.theme = theme;
  localStorage.setItem("repertory.theme", theme);
  redraw();
}
setTheme(localStorage.getItem("repertory.theme") ?? "auto");

export function sidebar(current) {
  const waiting = use("approvals/count").value;
  const { theme } = document.documentElement.dataset;
  const link = ([page, { label, offered = () => true }]) =>
    offered() && h(
      "a", { "key": page, "href": `#${page}`, "aria-current": page === current ? "page" : null }, label,
      page === "approvals" && waiting?.count > 0 && h("span.pill.warn", {}, count(waiting.count), waiting.more && "+"),
    );
  return h(
    "div#sidebar", { tabindex: -1 },
    h("header", {}, h("img", { src: "icon.svg", alt: "", width: 24, height: 24 }), h("strong", {}, "Repertory")),
    h("nav", { "aria-label": "Pages" }, Object.entries(PAGES).map(link)),
    finder(waiting?.conversations ?? {}),
    h(
      "footer", {},
      h("bdi#caller", {}, me.name, me.read_only && " (read-only)"),
      h("button.quiet", { onclick: () => setTheme(THEMES[theme] ?? "auto") }, `Theme: ${theme}`),
      h("button.quiet", { onclick: signOut }, "Sign out"),
    ),
  );
}
