// The server parses Markdown, and gives a tree of tags and strings. Until that has come, a text is shown as it is.

import { call, pause } from "./api.js";
import { h, memo } from "./dom.js";
import { afterDraw, redraw } from "./frame.js";

const MOST_CHARACTERS = 50_000;
const MOST_TEXTS = 200;
const TAGS = new Set("p h1 h2 h3 h4 h5 h6 blockquote ul ol li pre code em strong s br hr table thead tbody tr th td".split(" "));

const trees = new Map();
let wanted = new Set();
let growing = null;
let grown = { text: "", tree: [] };
let asking = false;

/** A text's tree, or null for now. */
export function treeOf(text) {
  if (!trees.has(text) && text.length <= MOST_CHARACTERS) wanted.add(text);
  return trees.get(text) ?? null;
}

export function forgetTrees() {
  trees.clear();
  wanted = new Set();
}

export const markdown = (text, tree) => h("div.markdown", {}, tree ? memo(tree, [], () => tree.map(node)) : provisional(text));

/** An answer that is still being written. */
export function growingMarkdown(text) {
  growing = text.length <= MOST_CHARACTERS && text !== grown.text ? text : null;
  return markdown(text, null);
}

/** What was last parsed of a growing answer, with the rest added as it is. */
function provisional(text) {
  if (!grown.tree.length || !text.startsWith(grown.text)) return h("p.unparsed", { dir: "auto" }, text);
  return extended(grown.tree, text.slice(grown.text.trimEnd().length)).map(node);
}

function extended(nodes, rest) {
  const last = nodes.at(-1);
  if (typeof last === "string") return [...nodes.with(-1, last.trimEnd()), rest];
  if (!last || !/^(p|h\d|blockquote|ul|ol|li|pre)$/.test(last[0])) return [...nodes, rest];
  return nodes.with(-1, [last[0], last[1], extended(last[2], rest)]);
}

function node(part) {
  if (typeof part === "string") return part;
  const [tag, { href, start, style }, children] = part;
  const inner = children.map(node);
  if (tag === "a" && /^(https?:\/\/|mailto:)/i.test(href)) return h("a", { href, title: href, target: "_blank", rel: "noopener noreferrer" }, inner);
  if (!TAGS.has(tag)) return inner;
  // The page's own title is the only h1.
  return h(/^h[1-5]$/.test(tag) ? `h${Number(tag[1]) + 1}` : tag, { start, class: style?.split(":")[1], dir: tag === "p" ? "auto" : null }, inner);
}

async function ask() {
  if (asking || !(wanted.size || growing)) return;
  const [texts, streamed, began] = [[], growing, performance.now()];
  let size = 0;
  for (const text of [streamed, ...[...wanted].reverse()].filter(Boolean)) {
    if ((size += text.length) > MOST_CHARACTERS || texts.length === MOST_TEXTS) break;
    texts.push(text);
  }
  [asking, growing] = [true, null];
  try {
    const answer = await call("markdown", { texts });
    texts.forEach((text, index) => (text === streamed ? (grown = { text, tree: answer.trees[index] }) : trees.set(text, answer.trees[index])));
    redraw();
    if (streamed) await pause(Math.max(150, 3 * (performance.now() - began))); // Each time, it is parsed from its start.
  } catch (error) {
    if (error.passing) await pause(1000);
    else for (const text of texts) text === streamed ? (grown = { text, tree: [] }) : trees.set(text, null);
  }
  for (const text of trees.keys()) wanted.delete(text);
  asking = false;
  redraw();
}

afterDraw.push(ask);
