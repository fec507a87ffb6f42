// A passing remark. It floats above the page, so that it moves nothing.

import { h } from "./dom.js";
import { redraw } from "./frame.js";

let message = "";
let timer;

export function notify(text) {
  message = text;
  clearTimeout(timer);
  if (text) timer = setTimeout(notify, 6000, "");
  redraw();
}

export const notice = () => h("div#notice", { role: "alert" }, message);
