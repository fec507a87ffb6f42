// An entry's images, fetched when they come into sight, and its files, fetched when they are saved.

import { insist } from "../core/api.js";
import { h, patch } from "../core/dom.js";
import { notify } from "../core/notice.js";

const IMAGE_TYPES = ["image/png", "image/jpeg", "image/gif", "image/webp"];

export function attachments(conversation, { id, data: { images = [], files = [] } }) {
  if (!images.length && !files.length) return null;
  const load = () => insist(`conversations/${conversation}/entries/${id}/attachments`);
  // What is drawn in here is its own, so that a redrawing of the entry leaves it alone.
  function mounted(node) {
    const place = node.appendChild(document.createElement("span"));
    patch(place, images.map(({ media_type: type }) => ` [${type}]`));
    const observer = new IntersectionObserver((sightings) => {
      if (!sightings.some((each) => each.isIntersecting)) return;
      observer.disconnect();
      load().then((found) => patch(place, found.images.map(image)), (error) => patch(place, [` [${error.message}]`]));
    });
    observer.observe(place);
  }
  const saver = (index) => async ({ currentTarget: button }) => {
    button.ariaBusy = true;
    await load().then((found) => save(found.files[index]), (error) => notify(error.message));
    button.ariaBusy = false;
  };
  return h(
    "span.attachments", {},
    images.length > 0 && h("span", { mounted }),
    files.map(({ name, media_type: type }, index) => h("button.quiet", { onclick: saver(index) }, `Save ${name ?? type}`)),
  );
}

function image({ media_type: type, data }) {
  return IMAGE_TYPES.includes(type) ? h("img", { src: `data:${type};base64,${data}`, alt: "An attached image" }) : ` [${type}]`;
}

// Never under its own media type, or the browser might show a sender's HTML as a page of the console.
function save({ name, data }) {
  const bytes = Uint8Array.from(atob(data), (character) => character.charCodeAt(0));
  const href = URL.createObjectURL(new Blob([bytes], { type: "application/octet-stream" }));
  Object.assign(document.createElement("a"), { href, download: name ?? "file" }).click();
  URL.revokeObjectURL(href);
}
