// The app's actors, the messages that they failed on, and its schedules.

import { actionButton, actionOf, progress } from "../core/actions.js";
import { insist, requestId } from "../core/api.js";
import { h } from "../core/dom.js";
import { count, duration, gist, plainJson } from "../core/format.js";
import { pageLink } from "../core/places.js";
import { may } from "../core/session.js";
import { pill, verbatim, when } from "../core/widgets.js";
import { forAll, forOne, OPERATIONS } from "./bulk.js";
import { field, filters, metadataField, period, statuses, useFiltered } from "./filters.js";
import { evidence } from "./runs.js";
import { listing, sheet } from "./table.js";

export function actorsPage({ parameters }) {
  const columns = [
    ["Status", (each) => pill(each.status), "status"],
    ["Actor", (each) => h("code", {}, each.actor), "name"],
    ["Key", (each) => h("bdi", {}, each.key), "wide"],
    ["In its mailbox", (each) => count(each.queued), "number"],
    ["", ({ actor, key }) => h("a", { href: pageLink("dead-letters", { actor, key }) }, "Dead letters"), "controls"],
  ];
  const query = useFiltered("actors", parameters);
  return {
    title: "Actors",
    body: sheet("actors", filters(statuses("busy", "idle", "blocked"), field("Actor", "actor", "Any class")), listing(query, columns, "No actor matches.", (each) => `${each.actor}/${each.key}`)),
  };
}

export function deadLettersPage({ parameters }) {
  const nameOf = ({ actor, key, handler }) => `${actor}.${handler} to ${key}`;
  const failure = ({ id, reason, error, arguments: given, metadata }) =>
    evidence(id, [h("code", {}, reason), " ", h("span.muted", {}, error?.slice(0, 300))], verbatim("Error", error), verbatim("Arguments", plainJson(given, 2)), verbatim("Metadata", gist(metadata)));
  const columns = [
    ["Message", (each) => h("code", { title: each.id }, `${each.actor}.${each.handler}`), "name"],
    ["Key", (each) => h("bdi", {}, each.key), "place"],
    ["Reason", failure, "wide clipped"],
    ["Failed", (each) => when(each.failed), "time"],
    ["", (each) => [forOne(OPERATIONS.drop, each.id, nameOf(each)), forOne(OPERATIONS.resend, each.id, nameOf(each))], "controls"],
  ];
  const query = useFiltered("dead-letters", parameters);
  return {
    title: "Dead letters",
    actions: [forAll(OPERATIONS.resend, parameters, query, nameOf), forAll(OPERATIONS.drop, parameters, query, nameOf)],
    body: sheet(
      "dead-letters",
      filters(field("Actor", "actor", "Any class"), field("Key", "key", "Any"), field("Handler", "handler", "Any"), period(), metadataField()),
      listing(query, columns, "No dead letter matches."),
    ),
  };
}

export function schedulesPage({ parameters }) {
  const query = useFiltered("schedules", parameters);
  const columns = [
    ["Status", (each) => pill(each.status), "status"],
    ["Schedule", (each) => h("bdi", {}, each.name), "name"],
    ["Rule", (each) => (typeof each.when === "number" ? `every ${duration(each.when)}` : [h("code", {}, each.when), " ", h("span.muted", {}, each.zone)]), "time"],
    ["Latest round", ({ round_id: id, status }) => id && (status === "failed" ? evidence(id, "It failed") : h("code.muted", {}, id)), "wide clipped"],
    ["Next", (each) => !each.paused && each.due && when(each.due), "time"],
    ["", (each) => may("operate") && scheduleButtons(each, query), "controls"],
  ];
  return { title: "Schedules", body: sheet("schedules", filters(statuses("active", "paused", "failed")), listing(query, columns, "No schedule matches.", (each) => each.name)) };
}

const turns = new Map();

/** Unlike a run, a schedule is acted on again and again. Its next turn begins once the list shows what the last one did. */
function scheduleButtons({ name, paused }, query) {
  let turn = turns.get(name);
  if (actionOf(turn?.key)?.state === "done") turn.listing ??= query.value;
  if (!turn || (turn.listing && turn.listing !== query.value)) turns.set(name, (turn = { key: requestId() }));
  const post = (what, body = {}) => () => insist(`schedules/${encodeURIComponent(name)}/${what}`, body);
  const button = (verb, work) => actionButton(turn.key, verb, work, { key: verb, class: "quiet" });
  return [button("Run now", post("ring", { request_id: turn.key })), paused ? button("Resume", post("resume")) : button("Pause", post("pause")), progress(turn.key)];
}
