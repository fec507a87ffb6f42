// The open conversation's documents. Its view tells only their revisions, and an unfolded one is fetched as it changes.

import { insist } from "./api.js";
import { $, element, plainJson, sync } from "./dom.js";

const MOST_DOCUMENTS = 100;
const MOST_VALUES = 1000;
const UNFOLDED = 3;

const followers = new WeakMap();

export function drawDocuments(path, documents) {
  const list = $("documents").lastElementChild;
  const shown = documents.slice(0, MOST_DOCUMENTS);
  $("documents").hidden = !shown.length;
  // A name like "subagents.roster" is an extension's bookkeeping.
  const unfolded = shown.filter(({ id }) => !id.includes(".")).slice(0, UNFOLDED);
  sync(list, shown, ({ id }) => id, (each) => card(path, each.id, unfolded.includes(each)));
  shown.forEach(({ revision }, index) => followers.get(list.children[index])(revision));
}

function card(path, name, open) {
  const body = element("div", {}, "…");
  const node = element("details", { open }, element("summary", {}, element("code", {}, name)), body);
  let [latest, drawn, fetching] = [null, null, false];
  // One request at a time, so that an older answer cannot replace a newer one.
  async function follow(revision) {
    latest = revision;
    if (fetching) return;
    fetching = true;
    while (node.open && node.isConnected && drawn !== latest) {
      drawn = latest;
      try {
        const { value } = await insist(`${path}/documents/${encodeURIComponent(name)}`);
        body.replaceChildren(outline(value, { left: MOST_VALUES }));
      } catch (error) {
        body.replaceChildren(element("span.bad", {}, error.message));
        drawn = null;
        break;
      }
    }
    fetching = false;
  }
  node.ontoggle = () => follow(latest);
  followers.set(node, follow);
  return node;
}

/** JSON as nested lists, which read better than its source in a narrow column. */
function outline(value, budget) {
  if (typeof value === "string" && value) return element("bdi", {}, value);
  const pairs = value && typeof value === "object" && !JSON.isRawJSON?.(value) ? Object.entries(value) : [];
  if (!pairs.length) return element("code", {}, plainJson(value));
  const ordered = Array.isArray(value);
  const list = element(ordered ? "ol" : "ul");
  for (const [index, [key, inner]] of pairs.entries()) {
    if (budget.left-- <= 0) {
      list.append(element("li.muted", {}, `and ${(pairs.length - index).toLocaleString()} more`));
      break;
    }
    list.append(element("li", {}, !ordered && element("bdi.muted", {}, `${key} `), outline(inner, budget)));
  }
  return list;
}
