// Every node is made here. A string always becomes a text node, so no text is ever parsed as HTML.

export const $ = (id) => document.getElementById(id);

/** `element("a.quiet", {href}, "text", node)`. Children that are null, false or empty are left out. */
export function element(selector, properties, ...children) {
  const [tag, ...classes] = selector.split(".");
  const node = Object.assign(document.createElement(tag), properties);
  if (classes.length) node.classList.add(...classes);
  for (const child of children.flat()) if (child) node.append(child);
  return node;
}

export function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

const drawn = new WeakMap();

/** Makes a list's children match `items`. Those whose key is unchanged stay, with their focus and what was typed. */
export function sync(list, items, keyOf, make) {
  const before = drawn.get(list) ?? new Map();
  const now = new Map(items.map((item) => [keyOf(item), item]));
  for (const [key, node] of before) if (!now.has(key)) node.remove();
  let next = list.firstChild;
  for (const [key, item] of now) {
    const node = before.get(key) ?? make(item);
    now.set(key, node);
    if (node === next) next = next.nextSibling;
    else list.insertBefore(node, next);
  }
  drawn.set(list, now);
}

/** JSON in which invisible and reordering characters are spelled out, so that it reads as it will run. */
export function plainJson(value, indent = 0) {
  const escape = (found) => found.split("").map((unit) => `\\u${unit.charCodeAt(0).toString(16).padStart(4, "0")}`).join("");
  return JSON.stringify(value, null, indent).replace(/[\p{Cf}\u007f-\u009f\u2028\u2029]/gu, escape);
}

export const linkTo = (id) => `#/${encodeURIComponent(id)}`;

/** Asks for one line. The dialog stays open, and shows the error, until `act` has succeeded. */
export function ask({ title, explanation, label, verb }, act) {
  const dialog = $("dialog");
  const [heading, note, input, error] = dialog.firstElementChild.children;
  const [cancel, confirm] = dialog.querySelectorAll("button");
  [heading.textContent, note.textContent, error.textContent, confirm.textContent] = [title, explanation, "", verb];
  Object.assign(input, { value: "", placeholder: label, ariaLabel: label });
  cancel.onclick = () => dialog.close();
  dialog.onsubmit = async (event) => {
    event.preventDefault();
    confirm.disabled = true;
    try {
      await act(input.value.trim());
      dialog.close();
    } catch (failure) {
      error.textContent = failure.message;
    } finally {
      confirm.disabled = false;
    }
  };
  dialog.showModal();
}

export function notify(message) {
  $("notice").firstChild.textContent = message;
  $("notice").hidden = !message;
}

/** A handler whose failure is shown. */
export const reported = (action) => async (...values) => {
  try {
    await action(...values);
  } catch (error) {
    notify(error.message);
  }
};
