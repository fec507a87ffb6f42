// The page is a function of the state. Whatever changes the state calls `redraw`.

import { $, patch } from "./dom.js";

let view = () => [];
let due = false;

/** Called after each drawing. */
export const afterDraw = [];

export function show(wholePage) {
  view = wholePage;
  drawNow();
}

export function redraw() {
  if (due) return;
  due = true;
  requestAnimationFrame(() => due && drawNow());
}

/** For when the next key that is typed must find the page changed. */
export function drawNow() {
  due = false;
  const focused = document.activeElement;
  const mounting = patch($("root"), [view()]);
  if (document.activeElement === document.body && focused?.isConnected) focused.focus({ preventScroll: true }); // Its row moved.
  for (const each of [...mounting, ...afterDraw]) each();
}
