// Views describe nodes with `h`, and `patch` makes the page match. A node with a key keeps its identity, and with it its
// focus and what is unfolded. A string always becomes a text node, so no text is ever parsed as HTML.

export const $ = (id) => document.getElementById(id);

/**
 * `h("a#home.quiet", {href}, "text", children)`. Children that are null, false or empty are left out.
 *
 * A property is an attribute, except for: `key`; handlers, such as `onclick`; `vars`, which are CSS variables; `value`,
 * which a field always shows; `initial`, which it shows until the person changes it; and `mounted(node)`.
 */
export function h(selector, properties, ...children) {
  const [first, ...classes] = selector.split(".");
  const [tag, id] = first.split("#");
  const props = { id, ...properties, class: [...classes, properties?.class].filter(Boolean).join(" ") || null };
  return { tag, props, children };
}

const drawn = new WeakMap();
const childrenOf = new WeakMap();

export function patch(parent, children, mounting = []) {
  const before = childrenOf.get(parent) ?? new Map();
  const now = flatten(children, "", new Map());
  for (const [key, node] of before) if (!now.has(key)) node.remove();
  let next = parent.firstChild;
  for (const [key, view] of now) {
    const node = before.get(key) ?? (view.tag ? document.createElement(view.tag) : document.createTextNode(""));
    now.set(key, node);
    if (node === next) next = next.nextSibling;
    else parent.insertBefore(node, next);
    update(node, view, mounting);
  }
  childrenOf.set(parent, now);
  return mounting;
}

/** A child without a key is known by its place, which counts those that are left out. */
function flatten(children, path, found) {
  children.forEach((child, index) => {
    if (Array.isArray(child)) flatten(child, `${path}${index}/`, found);
    else if (child) found.set(`${path}${child.props?.key ? `=${child.props.key}` : index} ${child.tag}`, child.tag ? child : String(child));
  });
  return found;
}

function update(node, view, mounting) {
  const old = drawn.get(node);
  if (old === view) return;
  drawn.set(node, view);
  if (!view.tag) return void (node.data = view);
  patch(node, view.children, mounting);
  for (const name in { ...old?.props, ...view.props }) {
    const value = view.props[name];
    if (name === "value" && value !== undefined && node.value !== value) node.value = value;
    else if (value !== old?.props[name]) set(node, name, value);
  }
  if (!old && view.props.mounted) mounting.push(() => view.props.mounted(node));
}

function set(node, name, value) {
  if (name === "key" || name === "mounted" || name === "value") return;
  if (name === "initial") node.value = value;
  else if (name === "vars") for (const each in value) node.style.setProperty(`--${each}`, value[each]);
  else if (name.startsWith("on")) node[name] = value;
  else if (value === null || value === undefined || (value === false && !name.startsWith("aria-"))) node.removeAttribute(name);
  else node.setAttribute(name, value === true && !name.startsWith("aria-") ? "" : value);
}

const remembered = new WeakMap();

/** What `make` gave for this subject before, while the inputs are the same. `patch` then skips it whole. */
export function memo(subject, inputs, make) {
  const old = remembered.get(subject);
  if (old?.inputs.length === inputs.length && old.inputs.every((each, index) => each === inputs[index])) return old.view;
  const view = make();
  remembered.set(subject, { inputs, view });
  return view;
}
