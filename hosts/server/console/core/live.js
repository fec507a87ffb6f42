// What views read from the server. A query lives while some view uses it, and is asked again as time passes.

import { call, withQuery } from "./api.js";
import { afterDraw, redraw } from "./frame.js";

export const OFTEN = 2000;
export const SELDOM = 5000;
export const ONCE = Infinity;
const BREATH = 200;
const SLACK = 3;

const queries = new Map();

class Query {
  /** The last answer. It stays through an outage, and is null before the first and after a refusal. */
  value = null;
  error = null;
  busy = false;
  used = true;
  dropped = false;
  due = 0;
  #rested = 0;

  hurry() {
    [this.due, this.#rested] = [0, 0];
    this.askIfDue();
  }

  /** One request at a time, so that an older answer cannot replace a newer one. A slow server gets longer rests. */
  async askIfDue() {
    const began = performance.now();
    if (this.busy || document.hidden || began < Math.max(this.due, this.#rested)) return;
    [this.busy, this.due] = [true, Infinity];
    try {
      [this.value, this.error] = [await this.load(this), null];
    } catch (error) {
      [this.value, this.error] = [error.passing ? this.value : null, error];
    }
    const now = performance.now();
    this.due = Math.min(this.due, now + (this.error?.passing ? 1000 : this.every));
    [this.busy, this.#rested] = [false, now + Math.min(Math.max(BREATH, SLACK * (now - began)), this.error ? BREATH : 10_000)];
    redraw();
  }
}

/** By default `key` is a path to GET. A new `version` has it asked again. */
export function use(key, { every = OFTEN, load = () => call(key), version } = {}) {
  if (!queries.has(key)) queries.set(key, new Query());
  const query = queries.get(key);
  if (version !== query.version) query.due = 0;
  return Object.assign(query, { every, load, version, used: true });
}

/** A listing, as `{items, next}`. `more()` makes it longer. */
export function usePages(key, { size = 50, every = OFTEN, path = () => key } = {}) {
  async function load({ pages = 1 }) {
    const [items, wanted, first] = [new Map(), pages * size, path()];
    let next = null;
    // A page may be short and still have a next one.
    for (let tries = 0; !tries || (next && items.size < wanted && tries < 5 * pages); tries++) {
      const page = await call(withQuery(first, { limit: Math.min(wanted - items.size, 1000), after: next }));
      for (const item of page.items) items.set(item.id ?? item.cursor ?? item.task.id, item);
      next = page.next;
    }
    return { items: [...items.values()], next };
  }
  const query = use(key, { every, load });
  query.more = () => Object.assign(query, { pages: (query.pages ?? 1) + 1 }).hurry();
  return query;
}

/** After something that the person did, who is waiting to see it. */
export function refresh() {
  for (const query of queries.values()) if (query.every <= SELDOM) query.hurry();
}

/** After a change that may be one of many. */
export function refreshSoon() {
  for (const query of queries.values()) if (query.every <= OFTEN) query.due = 0;
}

/** The error of some query that waits for the server. */
export const outage = () => [...queries.values()].find((query) => query.error?.passing)?.error;

function askAll() {
  for (const query of queries.values()) query.askIfDue();
}

afterDraw.push(() => {
  for (const [key, query] of queries) {
    query.dropped = !query.used;
    query.used = false;
    if (query.dropped) queries.delete(key);
  }
  askAll();
});
setInterval(askAll, 100);
