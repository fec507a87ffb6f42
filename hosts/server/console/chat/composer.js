// The message box.

import { actionButton, progress } from "../core/actions.js";
import { insist } from "../core/api.js";
import { hasDialog } from "../core/dialog.js";
import { $, h } from "../core/dom.js";
import { drawNow } from "../core/frame.js";
import { adopt, draftOf, send, setDraft } from "./outbox.js";

export function composer({ id, view, refused }, onSent) {
  const run = view?.conversation.run_id;
  function submit(event, lane) {
    event.preventDefault();
    const text = draftOf(id).replace(/^\s*\n/, "").trimEnd(); // The first line keeps its indentation.
    if (!text || refused) return;
    setDraft(id, "");
    send(id, text, lane);
    onSent();
    drawNow();
  }
  function abort() {
    adopt(id, view.inbox);
    // All its foreground work, but only during this very run. Another may have begun by the time this arrives.
    return insist(`conversations/${id}/abort?wait=false&run=${run}`, {});
  }
  function onkeydown(event) {
    if (event.key === "Enter" && !event.shiftKey && !event.isComposing) submit(event, event.altKey ? "follow_up" : "steer");
  }
  const mounted = (node) => matchMedia("(hover: hover)").matches && !hasDialog() && document.activeElement !== $("search") && node.focus();
  const hint = refused ? "This cannot be sent." : run ? "Enter steers · Alt+Enter queues" : "Enter sends · Shift+Enter for a new line";
  return h(
    "form#composer", { onsubmit: (event) => submit(event, "steer") },
    h("textarea#message", {
      "rows": 1, "aria-label": "Message", "placeholder": run ? "Steer the agent while it works…" : "Message the agent…", "value": draftOf(id),
      "oninput": ({ target }) => setDraft(id, target.value), onkeydown, mounted,
    }),
    h(
      "div.buttons", {},
      progress(`abort ${run}`) || h("span#hint", {}, hint),
      run && actionButton(`abort ${run}`, "Abort", abort, { class: "danger" }),
      run && h("button", { type: "button", title: "Send once this run has answered (Alt+Enter)", onclick: (event) => submit(event, "follow_up") }, "Queue"),
      h("button.primary", { disabled: Boolean(refused) }, run ? "Steer" : "Send"),
    ),
  );
}
