// Beside the transcript: the supervision tree, the documents, the usage and the agent.

import { actionButton, progress } from "../core/actions.js";
import { insist } from "../core/api.js";
import { h } from "../core/dom.js";
import { count, dollars, gist, relative, tokensOf } from "../core/format.js";
import { linkTo, pageLink } from "../core/places.js";
import { may } from "../core/session.js";
import { facts, pill } from "../core/widgets.js";
import { documents } from "./documents.js";

export const MOST_TASKS = 500;

export function details({ path, view }, tasks) {
  const { id, usage: own, tree_usage: all, metadata } = view.conversation;
  const { model, thinking, tools, extensions, directory } = view.agent;
  const below = tokensOf(all) - tokensOf(own);
  return h(
    "aside#details.scrolls", { "aria-label": "Details", "tabindex": -1 },
    h("h2", {}, "Supervision tree"),
    h("ul#tasks", {}, tasks?.items.map((node) => taskRow(node, id))),
    h("p.muted", {}, tasks?.next ? `Only the first ${MOST_TASKS} are shown.` : tasks?.items.length === 0 && "No live tasks."),
    documents(path, view.documents),
    h("h2", {}, "Usage"),
    facts("dl#usage", {
      "Responses": count(all.turns),
      "Tokens in": count(all.input_tokens),
      "From cache": all.cache_read_tokens && count(all.cache_read_tokens),
      "Tokens out": count(all.output_tokens),
      "By subagents": below && count(below),
      "Cost": all.cost && dollars(all.cost),
      "History": h("a", { href: pageLink("runs", { conversation: id }) }, "Its runs"),
    }),
    h("h2", {}, "Agent"),
    facts("dl#agent", {
      Model: [model ?? "none"].flat().join(", "), Thinking: thinking, Tools: tools?.join(", "), Extensions: extensions?.join(", "),
      Directory: directory, Metadata: gist(metadata), Id: id,
    }),
  );
}

function taskRow({ task, label, activity, depth }, home) {
  const name = label.replace(/^tool /, "");
  const asks = task.sleep?.signal === "approval";
  const state = task.blocked ? "blocked" : task.aborting ? "aborting" : asks ? "needs approval" : task.status;
  const timed = task.sleep?.until && !task.sleep.signal && !task.sleep.submission;
  const why = asks ? "" : task.sleep?.details?.subagent ? "for its subagent" : timed ? `wakes ${relative(task.sleep.until)}` : activity;
  const notes = [
    task.kind === "repertory.tool" && task.input && gist(task.input.arguments).slice(0, 80),
    why !== task.status && why.replace(/^(waiting|sleeping) /, "").replace(" (all_settled)", ""),
    task.background && "in the background",
    task.crashes && `resumed after ${task.crashes} ${task.crashes === 1 ? "crash" : "crashes"}`,
  ];
  const key = `abort ${task.id}`;
  const looks = { "text": "×", "class": "quiet", "aria-label": `Abort ${name} ${task.id}`, "title": "Abort this task" };
  return h(
    "li", { key: task.id, title: `${task.id}: ${activity}`, vars: { depth: Math.min(depth, 10) } },
    h(
      "div", {},
      task.conversation_id === home ? h("code", {}, name) : h("a", { href: linkTo(task.conversation_id) }, h("code", {}, name)),
      pill(state, state === "waiting" ? "" : undefined),
      may("abort_task") && actionButton(key, "Abort", () => insist(`tasks/${task.id}/abort`, {}), looks),
    ),
    h("small", {}, notes.filter(Boolean).join(" · ")),
    progress(key),
  );
}
