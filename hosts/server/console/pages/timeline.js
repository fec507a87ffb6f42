// One run: each step against the clock, what it cost, and why it failed.

import { h } from "../core/dom.js";
import { compact, count, dollars, duration, exactly, gist, now, plainJson, tokensOf } from "../core/format.js";
import { OFTEN, ONCE, SELDOM, use } from "../core/live.js";
import { linkTo } from "../core/places.js";
import { oversees } from "../core/session.js";
import { facts, fold, pending, pill, toneOf, traceback, verbatim } from "../core/widgets.js";
import { homeOf, isLive, runButton, took } from "./runs.js";
import { sheet } from "./table.js";

export function timelinePage({ id }) {
  const path = `runs/${encodeURIComponent(id)}`;
  const query = use(`${path}/timeline`);
  const above = h("a", { href: "#runs" }, "Runs");
  if (!query.value) return { title: id, above, body: sheet(id, pending(query)) };
  const { run, steps } = query.value;
  const edits = new Map(steps.filter(({ kind, data }) => kind === "approval" && data.arguments).map((each) => [each.call_id, each.data.arguments]));
  query.every = isLive(run) ? OFTEN : SELDOM;
  const times = [run, ...steps].flatMap((each) => [each.started, each.ended ?? (isLive(each) && now())]).filter(Boolean);
  const start = times.reduce((one, other) => Math.min(one, other), Infinity);
  const span = Math.max(times.reduce((one, other) => Math.max(one, other), 0) - start, 0.001);
  return {
    title: homeOf(run) ?? id,
    above,
    heading: pill(run.status),
    actions: runButton(run, isLive(run) ? "danger" : "primary"),
    body: sheet(
      id,
      facts("dl.summary", {
        Started: run.started ? exactly(run.started) : "unknown",
        Took: took(run) || "unknown",
        Tokens: run.usage && `${count(run.usage.input_tokens)} in · ${count(run.usage.output_tokens)} out`,
        Cost: run.usage?.cost > 0 && dollars(run.usage.cost),
        Conversation: h("a", { href: linkTo(run.conversation_id) }, "Open"),
        Metadata: gist(run.metadata ?? {}),
        Id: h("code", {}, run.id),
      }),
      (run.reason || run.detail) && h("section.callout", { class: toneOf(run.status) }, run.reason && h("code", {}, run.reason), h("p", {}, run.detail), traceback(query.value.traceback)),
      h(
        "section#steps", { "aria-label": "Timeline" },
        h("header", {}, h("span", {}, "Step"), h("span.axis", {}, h("span", {}, "0"), h("span", {}, duration(span))), ["Took", "Tokens", "Cost"].map((title) => h("span.number", {}, title))),
        steps.map((step) => stepRow(path, step, step.kind === "call" && edits.get(step.id), start, span)),
      ),
    ),
  };
}

/** `edited` is what a call ran with, if a person changed its arguments. */
function stepRow(path, step, edited, start, span) {
  const { kind, id, name, status, started, usage, data } = step;
  const ended = step.ended ?? (isLive(step) ? now() : started);
  const bar = started && h("span.bar", { "class": status, "data-kind": kind, "vars": { from: (started - start) / span, length: (ended - started) / span } });
  const note = kind === "call" && status !== "failed" ? gist(edited || (data.arguments ?? {})) : step.text || (data.calls?.length ? `calls ${data.calls.join(", ")}` : "");
  const summary = [
    h(
      "span.what", { class: step.call_id && kind !== "call" && "inner" },
      h("span.kind", {}, kind === "retry" ? "pause" : kind), name && h("code", {}, name), data.try > 1 && pill(`try ${data.try}`), edited && pill("edited"), status !== "done" && pill(status),
      h("bdi.muted", {}, note.slice(0, 200)),
    ),
    h("span.track", {}, bar),
    h("span.number", {}, kind !== "input" && took(step)),
    h("span.number", {}, usage && tokensOf(usage) > 0 && compact(tokensOf(usage))),
    h("span.number", {}, usage?.cost > 0 && dollars(usage.cost)),
  ];
  return fold("details.step", `${path} ${kind} ${id}`, summary, () => stepBody(path, step, edited));
}

function stepBody(path, { kind, id, status, started, ended, text, usage, data, traceback: raised }, edited) {
  const label = status === "failed" ? "Error" : ({ input: "Message", request: "Answer", approval: "Decision" }[kind] ?? "Result");
  const tokens = usage && `${count(usage.input_tokens)} tokens in, ${count(usage.cache_read_tokens)} from the cache, ${count(usage.output_tokens)} out`;
  return h(
    "div.inside", {},
    h("p.muted", {}, [started ? exactly(started) : "Its start is unknown", tokens].filter(Boolean).join(" · ")),
    verbatim(kind === "approval" ? "Edited arguments" : edited ? "Asked for" : "Arguments", data.arguments && plainJson(data.arguments, 2)),
    verbatim("Allowed as", edited && plainJson(edited, 2)),
    verbatim(label, text),
    verbatim("Reason", data.reason),
    traceback(raised),
    kind === "subagent" && h("p", {}, h("a", { href: `#runs/${id}` }, "The subagent's timeline")),
    kind === "request" && ended && oversees() && fold("details.request", `${path} seen ${id}`, "The request as the model saw it", () => request(`${path}/requests/${id}`)),
  );
}

function request(path) {
  const query = use(path, { every: ONCE });
  if (!query.value) return pending(query);
  const { model, system, messages, tools, settings, exact } = query.value;
  const wording = ({ text, calls = [], attachments = [] }) =>
    [text, ...calls.map((call) => `→ ${call.name}(${plainJson(call.arguments)})`), ...attachments.map((each) => `[${each.name ?? each.media_type}]`)].filter(Boolean).join("\n");
  return [
    !exact && h("p.warn", {}, "This is rebuilt from the transcript, and may differ from what was sent."),
    verbatim("Settings", plainJson({ model, ...settings }, 2)),
    verbatim("System", system),
    messages.map((message) => verbatim([message.role, message.name, message.error].filter(Boolean).join(" · "), wording(message) || "(no text)")),
    verbatim("Tools", tools.length > 0 && plainJson(tools, 2)),
  ];
}
