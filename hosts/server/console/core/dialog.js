// One dialog at a time.

import { $, h } from "./dom.js";
import { drawNow, redraw } from "./frame.js";

let open = null;

export const hasDialog = () => open !== null;

/** `body()` gives what stands under the title. */
export function openDialog(title, body) {
  open = { title, body, key: `dialog ${performance.now()}` };
  drawNow();
}

export function closeDialog() {
  $("dialog")?.close(); // That gives the focus back.
  open = null;
  drawNow();
}

export function dialog() {
  const shown = open;
  const onclose = () => open === shown && closeDialog();
  return open && h(
    "dialog#dialog", { "key": open.key, "aria-labelledby": "dialog-title", "mounted": (node) => node.showModal(), onclose },
    h("h2#dialog-title", {}, open.title), open.body(),
  );
}

/** Asks for one line. The dialog stays open, and shows the error, until `work` has succeeded. */
export function ask({ title, explanation, label, verb }, work) {
  let [busy, problem] = [false, ""];
  async function onsubmit(event) {
    event.preventDefault();
    if (busy) return;
    const asking = open;
    [busy, problem] = [true, ""];
    redraw();
    try {
      await work(event.target.elements[0].value.trim());
      if (open === asking) closeDialog();
    } catch (error) {
      problem = error.message;
    }
    busy = false;
    redraw();
  }
  openDialog(title, () => h(
    "form", { onsubmit },
    h("p.muted", {}, explanation),
    h("input", { "autocomplete": "off", "placeholder": label, "aria-label": label }),
    problem && h("p.bad", { role: "alert" }, problem),
    h("div.buttons", {}, h("button", { type: "button", onclick: closeDialog }, "Cancel"), h("button.primary", { "aria-busy": busy }, verb)),
  ));
}
