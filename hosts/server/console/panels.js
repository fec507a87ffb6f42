// What surrounds the transcript: the list of conversations, the task tree, approvals, the inbox and the figures.

import { insist, parse } from "./api.js";
import { $, element, linkTo, notify, plainJson, reported, setText, sync } from "./dom.js";

const MOST_TASKS = 500;

export const titleOf = (info) => info.name ?? `${info.parent_id ? "Subagent" : info.forked_at ? "Fork" : "Conversation"} ${info.id}`;

/** Subagents are listed below their parent while it, or one of them, is open. */
export function drawConversations(all, approvals, currentId) {
  const byId = new Map(all.map((info) => [info.id, info]));
  const lineOf = (id) => (byId.has(id) ? [id, ...lineOf(byId.get(id).parent_id)] : []);
  const open = new Set(lineOf(currentId));
  const asking = new Set(approvals.flatMap((each) => lineOf(each.conversation_id)));
  const family = (info, depth) => {
    const children = open.has(info.id) ? all.filter((each) => each.parent_id === info.id).reverse() : [];
    return [{ info, depth }, ...children.flatMap((each) => family(each, depth + 1))];
  };
  const wanted = $("filter").value.trim().toLowerCase();
  const rows = wanted
    ? all.filter((info) => `${titleOf(info)} ${info.id}`.toLowerCase().includes(wanted)).map((info) => ({ info, depth: 0 }))
    : all.filter((info) => !byId.has(info.parent_id)).flatMap((info) => family(info, 0));
  const row = ({ info }) =>
    element("li", {}, element("a", { href: linkTo(info.id) }, element("span.dot", { role: "img" }), element("bdi", {}, titleOf(info)), element("time")));
  sync($("conversations"), rows, ({ info }) => info.id, row);
  rows.forEach(({ info, depth }, index) => {
    const link = $("conversations").children[index].firstChild;
    const [tone, state] = asking.has(info.id) ? ["warn", "needs approval"] : info.run_id ? ["busy", "working"] : ["", "idle"];
    Object.assign(link.firstChild, { className: `dot ${tone}`, title: state, ariaLabel: state });
    link.ariaCurrent = info.id === currentId ? "page" : null;
    link.style.setProperty("--depth", depth);
    setText(link.lastChild, ago(info.updated));
  });
}

function ago(time) {
  const minutes = Math.floor((Date.now() / 1000 - time) / 60);
  if (minutes < 1) return "now";
  return minutes < 60 ? `${minutes}m` : minutes < 1440 ? `${Math.floor(minutes / 60)}h` : `${Math.floor(minutes / 1440)}d`;
}

export function drawTasks({ items: nodes, next }, currentId, onChange) {
  const key = ({ task, activity, depth }) => [task.id, task.status, task.crashes, task.aborting, activity, depth].join();
  sync($("tasks"), nodes.slice(0, MOST_TASKS), key, ({ task, label, activity, depth }) => {
    const asks = task.sleep?.signal === "approval";
    const tone = task.blocked || task.aborting ? "bad" : asks ? "warn" : task.status === "running" ? "busy" : "";
    const name = label.replace(/^tool /, "");
    const abort = reported(async () => onChange(await insist(`tasks/${task.id}/abort`, {})));
    const why = asks ? "for a person's approval" : task.sleep?.details?.subagent ? "for its subagent" : activity;
    const facts = [why !== task.status && why.replace(/^(waiting|sleeping) /, "").replace(" (all_settled)", ""), task.background && "in the background"];
    if (task.crashes) facts.push(`resumed after ${task.crashes} ${task.crashes === 1 ? "crash" : "crashes"}`);
    const row = element(
      "li", { title: `${task.id}: ${activity}` },
      element(
        "div", {},
        task.conversation_id === currentId ? element("code", {}, name) : element("a", { href: linkTo(task.conversation_id) }, element("code", {}, name)),
        element("button.quiet.aborts-task", { onclick: abort, ariaLabel: `Abort ${name} ${task.id}`, title: "Abort this task" }, "×"),
        element(tone ? `span.pill.${tone}` : "span.pill", {}, task.blocked ? "blocked" : task.aborting ? "aborting" : task.status),
      ),
      element("small", {}, facts.filter(Boolean).join(" · ")),
    );
    row.style.setProperty("--depth", Math.min(depth, 10));
    return row;
  });
  const more = nodes.length - MOST_TASKS;
  setText($("no-tasks"), more > 0 ? `And ${next ? "at least " : ""}${more.toLocaleString()} more.` : nodes.length ? "" : "No live tasks.");
}

export function drawApprovals(approvals, currentId, onChange) {
  sync($("approvals"), approvals, (each) => each.id, (approval) => {
    const original = plainJson(approval.arguments, 2);
    const given = element("textarea", { value: original, ariaLabel: "Arguments", spellcheck: false, rows: Math.min(10, original.split("\n").length) });
    given.readOnly = !document.body.dataset.rights.split(" ").includes("approve");
    const reason = element("input", { placeholder: "Reason (optional)", ariaLabel: "Reason" });
    const answer = (allow) =>
      reported(async () => {
        const edited = allow && given.value !== original ? { arguments: edit(given.value) } : {};
        const { status, decision } = await insist(`approvals/${approval.id}`, { allow, reason: reason.value, ...edited });
        if (status === "conflict") notify(`${decision.by ?? "Somebody"} answered first: it was ${decision.verdict}.`);
        else notify(status === "late" ? "Too late: the call has expired or was aborted." : "");
        onChange();
      });
    const from = approval.conversation_id !== currentId && element("a", { href: linkTo(approval.conversation_id) }, "in a subagent");
    const until = approval.deadline && element("small", {}, `until ${new Date(approval.deadline * 1000).toLocaleString()}`);
    return element(
      "section.approval", { ariaLabel: `Approval of ${approval.tool}` },
      element("h2", {}, element("code", {}, approval.tool), " needs approval ", from, until),
      given,
      element("div.approves", {}, reason, element("button", { onclick: answer(false) }, "Deny"), element("button.primary", { onclick: answer(true) }, "Allow")),
    );
  });
}

function edit(text) {
  try {
    const edited = parse(text);
    if (edited?.constructor === Object) return edited;
  } catch (error) {
    throw new Error(`The arguments are not JSON, and the call still waits: ${error.message}`);
  }
  throw new Error("The arguments must be a JSON object. The call still waits.");
}

export function drawInbox(queued, unsent) {
  const lanes = { steer: "steering", follow_up: "queued", write: "to be added" };
  sync($("inbox"), [...queued, ...unsent], (each) => each.id, ({ id, lane, kind, text, metadata }) => {
    const withdraw = reported(async () => {
      if (!(await insist(`submissions/${id}/withdraw`, {})).withdrawn) notify("It is no longer queued.");
    });
    return element(
      "li", {},
      element("span.pill", {}, lanes[lane] ?? "sending"),
      element("bdi", { title: text }, text || kind),
      metadata?.sender && element("small", {}, String(metadata.sender)),
      lane && element("button.quiet.writes", { onclick: withdraw }, "Withdraw"),
    );
  });
}

export function drawFigures(view) {
  const { usage: own, tree_usage: all } = view?.conversation ?? {};
  const count = (number) => number.toLocaleString();
  const below = all && all.input_tokens + all.output_tokens - own.input_tokens - own.output_tokens;
  drawPairs($("usage"), all && {
    "Responses": count(all.turns),
    "Tokens in": count(all.input_tokens),
    "From cache": all.cache_read_tokens && count(all.cache_read_tokens),
    "Tokens out": count(all.output_tokens),
    "By subagents": below && count(below),
    "Cost": all.cost && `$${all.cost.toFixed(4)}`,
  });
  const { model, thinking, tools, extensions, directory } = view?.agent ?? {};
  drawPairs($("agent"), view && {
    Model: model ?? "none", Thinking: thinking, Tools: tools?.join(", "), Extensions: extensions?.join(", "), Directory: directory, Id: view.conversation.id,
  });
}

function drawPairs(list, pairs) {
  const given = Object.entries(pairs ?? {}).filter(([, value]) => value);
  sync(list, given, String, ([name, value]) => element("div", {}, element("dt", {}, name), element("dd", {}, value)));
}
