// The address bar. `#/NAME` is a conversation, and `#runs/ID?status=failed` one of the other pages.

import { withQuery } from "./api.js";
import { unescaped } from "./session.js";

export const linkTo = (conversation, entry) => withQuery(`#/${encodeURIComponent(conversation)}`, { entry });
export const pageLink = (page, parameters = {}) => withQuery(`#${page}`, parameters);

export function here() {
  const [, name, entry] = /^#\/(.+?)(?:\?entry=(e\d+_\w+))?$/s.exec(location.hash) ?? [];
  if (name) return { page: "conversation", id: unescaped(name), parameters: { entry } };
  const [, page, id, query] = /^#?([^/?]*)\/?([^?]*)\??(.*)/s.exec(location.hash);
  return { page: page || "overview", id: unescaped(id), parameters: Object.fromEntries(new URLSearchParams(query)) };
}

/** The present page, with some of its parameters changed. */
export const withParameters = (changed) => pageLink(here().page, { ...here().parameters, ...changed });
