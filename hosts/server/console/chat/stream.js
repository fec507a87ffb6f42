// The open conversation, as its stream shows it. A page holds this one stream, and asks for all else.

import { call, requestId, watch } from "../core/api.js";
import { redraw } from "../core/frame.js";
import { refreshSoon, SELDOM } from "../core/live.js";

export class Stream {
  view = null;
  /** The view's entries, and those that have slid out of its window or were loaded. */
  entries = [];
  earlier = false;
  /** Why it is trying to connect. */
  away = null;
  /** Why it has given up. */
  refused = null;
  /** As it was last known. */
  title = null;
  /** What the keys of actions begin with that hold only for this opening. */
  key = requestId();
  #stop = null;

  constructor(id) {
    this.id = id;
    this.path = `conversations/${encodeURIComponent(id)}`;
    this.follow();
  }

  /** A browser has six connections to a server for all its tabs, so a hidden tab gives up its stream. */
  follow() {
    this.close();
    if (document.hidden) return;
    const { signal } = (this.#stop = new AbortController());
    const onAway = (error) => ((this.away = error), redraw());
    watch(`${this.path}/watch`, signal, this.#take, onAway).catch((error) => {
      Object.assign(this, { refused: error, away: null, view: null, entries: [] });
      if (error.status !== 404) setTimeout(() => signal.aborted || this.follow(), SELDOM); // Only a deletion is for good.
      refreshSoon();
      redraw();
    });
  }

  close() {
    this.#stop?.abort();
  }

  #take = (view, operations) => {
    if (view.entries !== this.view?.entries) {
      const overlap = this.entries.findLastIndex((each) => each.id === view.entries[0]?.id);
      if (overlap < 0) this.earlier = view.earlier; // Some were missed in between.
      this.entries = [...this.entries.slice(0, Math.max(0, overlap)), ...view.entries];
    }
    Object.assign(this, { view, away: null, refused: null });
    if (!operations?.every(([name]) => name === "append")) refreshSoon();
    redraw();
  };

  async loadEarlier() {
    const first = this.entries[0].id;
    const page = await call(`${this.path}/entries?reverse=true&before=${first}`);
    if (this.entries[0]?.id !== first) return;
    this.entries = [...page.items.reverse(), ...this.entries];
    this.earlier = page.next !== null;
  }
}
