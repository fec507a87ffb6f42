// A click decides what the person saw, or nothing. A button of the class "steady" takes no click until it has stood in its
// place for a moment, and never the second half of a double click. The keyboard needs no such care, since focus stays
// with a row wherever that goes, but a key that is held down acts only once.

import { afterDraw } from "./frame.js";
import { notify } from "./notice.js";

const MOMENT = 500;

const places = new WeakMap();
let pressed = null;

function measure() {
  const now = performance.now();
  const buttons = [...document.querySelectorAll(".steady")];
  for (const button of buttons) {
    const { right, top } = button.getBoundingClientRect();
    const { scrollTop = 0, scrollHeight = 0 } = button.closest(".scrolls") ?? {};
    const old = places.get(button);
    const scrolled = old?.scrollHeight === scrollHeight && Math.abs(old.top + old.scrollTop - top - scrollTop) < 2;
    const stood = old && Math.abs(old.right - right) < 2 && (Math.abs(old.top - top) < 2 || scrolled);
    places.set(button, { right, top, scrollTop, scrollHeight, since: stood ? old.since : now });
  }
  for (const button of buttons) {
    const moving = now - places.get(button).since < MOMENT ? "true" : null;
    if (button.ariaDisabled !== moving) button.ariaDisabled = moving;
  }
}

function guard(event) {
  const button = event.target.closest(".steady");
  if (!button || event.detail === 0) return;
  measure();
  const began = pressed?.button === button ? pressed.time : performance.now(); // A screen reader presses nothing.
  pressed = null;
  if (event.detail === 1 && began - places.get(button).since >= MOMENT) return;
  event.preventDefault();
  event.stopPropagation();
  if (event.detail === 1) notify("That had only just moved there, so nothing was done. Look again, then click.");
}

addEventListener("pointerdown", ({ target }) => (pressed = { button: target.closest(".steady"), time: performance.now() }), true);
addEventListener("click", guard, true);
addEventListener("keydown", (event) => event.repeat && event.key === "Enter" && event.target.closest("button") && event.preventDefault(), true);
afterDraw.push(measure);
setInterval(() => document.hidden || measure(), 100);
