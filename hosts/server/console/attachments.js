// An entry's images, fetched when they come into sight, and its files, fetched when they are saved.

import { insist } from "./api.js";
import { element } from "./dom.js";

const IMAGE_TYPES = ["image/png", "image/jpeg", "image/gif", "image/webp"];

export function attachments(conversation, { id, data: { images = [], files = [] } }) {
  if (!images.length && !files.length) return null;
  const load = () => insist(`conversations/${conversation}/entries/${id}/attachments`);
  const shown = element("span.images", {}, images.map(({ media_type: type }) => ` [${type}]`));
  const failed = (error) => shown.append(` [${error.message}]`);
  const observer = new IntersectionObserver((sightings) => {
    if (!sightings.some((each) => each.isIntersecting)) return;
    observer.disconnect();
    load().then((found) => shown.replaceChildren(...found.images.map(image)), failed);
  });
  if (images.length) observer.observe(shown);
  const buttons = files.map(({ name, media_type: type }, index) =>
    element("button.quiet", { onclick: () => load().then((found) => save(found.files[index]), failed) }, `Save ${name ?? type}`),
  );
  return element("span.attachments", {}, shown, buttons);
}

function image({ media_type: type, data }) {
  return IMAGE_TYPES.includes(type) ? element("img", { src: `data:${type};base64,${data}`, alt: "An attached image" }) : ` [${type}]`;
}

// Never under its own media type, or the browser might show a sender's HTML as a page of the console.
function save({ name, data }) {
  const bytes = Uint8Array.from(atob(data), (character) => character.charCodeAt(0));
  const href = URL.createObjectURL(new Blob([bytes], { type: "application/octet-stream" }));
  element("a", { href, download: name ?? "file" }).click();
  URL.revokeObjectURL(href);
}
