// The Markdown that models write, straight to nodes. HTML in it is text, and an image is only a link.

import { element } from "./dom.js";

const DEEPEST = 12;
const FENCE = /^( {0,3})(`{3,}|~{3,})([^`]*)$/;
const HEADING = /^ {0,3}(#{1,6}) +(.*)/;
const RULE = /^ {0,3}([-*_])(?: *\1){2,} *$/;
const QUOTE = /^ {0,3}> ?/;
const ITEM = /^( {0,3})([-*+]|\d{1,9}[.)])( {1,4}|$)/;

// Every span has a longest length, so that no text takes quadratic time.
const SPAN = new RegExp(
  [
    /\\(?<escaped>[!-/:-@[-`{-~])/,
    /(?<!`)(?<ticks>`{1,3})(?!`)(?<code>[^]{1,1000}?)(?<!`)\k<ticks>(?!`)/,
    /!?\[(?<label>[^[\]]{0,500})\]\((?<target>(?:[^\s()]|\([^\s()]{0,200}\)){1,2000})(?: "[^"]{0,200}")?\)/,
    /<(?<angled>https?:\/\/[^\s<>]{1,2000})>/,
    /\b(?<bare>https?:\/\/(?:[^\s<>()]|\([^\s<>()]{0,200}\)){1,2000})(?<![.,;:!?'"*_\]])/,
    /(?<mark>\*{1,3}|~~)(?![\s*])(?<marked>[^]{1,1000}?)(?<![\s*])(?:(?<inner>\*)(?=\*\*))?\k<mark>(?!\*)/,
    /(?<![\p{L}\p{N}_])(?<low>_{1,3})(?![\s_])(?<lowered>[^]{1,1000}?)(?<![\s_])\k<low>(?![\p{L}\p{N}_])/u,
  ].map((each) => each.source).join("|"),
  "gu",
);

export function markdown(text) {
  return element("div.markdown", {}, blocks(text.split(/\r\n?|\n/), 0));
}

function blocks(lines, depth) {
  if (depth > DEEPEST) return [lines.join("\n")];
  const nodes = [];
  let at = 0;
  const takeWhile = (belongs) => {
    const start = at;
    while (at < lines.length && belongs(lines[at])) at++;
    return lines.slice(start, at);
  };
  const isTable = () => lines[at].includes("|") && isDivider(lines[at + 1] ?? "");
  const startsBlock = (line) => [FENCE, HEADING, RULE, QUOTE, ITEM].some((each) => each.test(line)) || isTable();

  function list(first) {
    const ordered = /\d/.test(first[2]);
    const node = element(ordered ? "ol" : "ul", ordered ? { start: parseInt(first[2]) } : {});
    for (let item = first; item && /\d/.test(item[2]) === ordered; item = ITEM.exec(lines[at] ?? "")) {
      const indent = new RegExp(`^(?: {${item[1].length + 2},${Math.max(item[0].length, item[1].length + 2)}}|\t)`);
      const head = lines[at++].slice(item[0].length);
      const rest = takeWhile((line) => !line.trim() || indent.test(line)).map((line) => line.replace(indent, ""));
      node.append(element("li", {}, blocks([head, ...rest], depth + 1)));
    }
    return node;
  }

  while (at < lines.length) {
    const line = lines[at];
    let found;
    if (!line.trim()) {
      at++;
    } else if ((found = FENCE.exec(line))) {
      const [, indent, fence] = found;
      at++;
      const code = takeWhile((each) => !each.trim().startsWith(fence) || each.trim().replaceAll(fence[0], ""));
      const text = code.map((each) => (each.startsWith(indent) ? each.slice(indent.length) : each)).join("\n");
      nodes.push(element("pre", {}, element("code", {}, text)));
      at++;
    } else if ((found = HEADING.exec(line))) {
      nodes.push(element(`h${Math.min(6, found[1].length + 1)}`, {}, spans(found[2])));
      at++;
    } else if (RULE.test(line)) {
      nodes.push(element("hr"));
      at++;
    } else if (QUOTE.test(line)) {
      const quoted = takeWhile((each) => QUOTE.test(each)).map((each) => each.replace(QUOTE, ""));
      nodes.push(element("blockquote", {}, blocks(quoted, depth + 1)));
    } else if ((found = ITEM.exec(line))) {
      nodes.push(list(found));
    } else if (isTable()) {
      nodes.push(table(takeWhile((each) => each.includes("|"))));
    } else {
      at++;
      const paragraph = [line, ...takeWhile((each) => each.trim() && !startsBlock(each))];
      nodes.push(element("p", { dir: "auto" }, spans(paragraph.join("\n"))));
    }
  }
  return nodes;
}

const cells = (line) => line.trim().replace(/^\||(?<!\\)\|$/g, "").split(/(?<!\\)\|/).map((cell) => cell.trim());

const isDivider = (line) => line.includes("|") && cells(line).every((cell) => /^:?-+:?$/.test(cell));

function table([head, divider, ...body]) {
  const sides = cells(divider).map((cell) => (cell.endsWith(":") ? (cell.startsWith(":") ? ".center" : ".right") : ""));
  const row = (tag, line) =>
    element("tr", {}, cells(line).map((cell, column) => element(tag + (sides[column] ?? ""), {}, spans(cell))));
  return element("table", {}, element("thead", {}, row("th", head)), element("tbody", {}, body.map((line) => row("td", line))));
}

function spans(text, depth = 0) {
  if (depth > DEEPEST) return [text];
  const nodes = [];
  let end = 0;
  for (const found of text.matchAll(SPAN)) {
    nodes.push(text.slice(end, found.index), span(found[0], found.groups, depth + 1));
    end = found.index + found[0].length;
  }
  return [...nodes, text.slice(end)];
}

function span(source, { escaped, code, label, target, angled, bare, mark, marked, inner = "", low, lowered }, depth) {
  if (escaped) return escaped;
  if (code) return element("code", {}, code);
  if (target) return link(target, label ? spans(label, depth) : target) ?? source;
  if (angled ?? bare) return link(angled ?? bare, angled ?? bare) ?? source;
  const content = spans((marked ?? lowered) + inner, depth);
  if (mark === "~~") return element("del", {}, content);
  const strength = (mark ?? low).length;
  return element(strength > 1 ? "strong" : "em", {}, strength === 3 ? element("em", {}, content) : content);
}

function link(target, content) {
  if (!/^(https?:\/\/|mailto:)/i.test(target) || !URL.canParse(target)) return null;
  const { href } = new URL(target);
  const node = element("a", { href, title: href, target: "_blank", rel: "noopener noreferrer" }, content);
  for (const nested of node.querySelectorAll("a")) nested.replaceWith(...nested.childNodes);
  return node;
}
