// Numbers, times and values, in words.

export const now = () => Date.now() / 1000;
export const count = (number) => number.toLocaleString();
export const compact = (number) => number.toLocaleString([], { notation: "compact", maximumFractionDigits: 1 });
export const plural = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;
export const tokensOf = (usage) => usage.input_tokens + usage.output_tokens;
export const words = (code) => code.replaceAll("_", " ");

export function dollars(cost) {
  const digits = cost && cost < 0.1 ? 4 : 2;
  return `$${cost.toLocaleString([], { minimumFractionDigits: digits, maximumFractionDigits: digits })}`;
}

const UNITS = [[86400, "d"], [3600, "h"], [60, "min"], [1, "s"]];

export function duration(seconds) {
  if (seconds < 1) return `${Math.max(0, Math.round(seconds * 1000))} ms`;
  if (seconds < 10) return `${seconds.toFixed(1)} s`;
  const index = UNITS.findIndex(([size]) => seconds >= size);
  const [[size, name], [smaller, smallerName] = []] = UNITS.slice(index);
  const rest = Math.floor((seconds % size) / smaller);
  return `${Math.floor(seconds / size)} ${name}${rest ? ` ${rest} ${smallerName}` : ""}`;
}

export function age(time) {
  const seconds = Math.abs(now() - time);
  const [size, name] = UNITS.find(([each]) => seconds >= each) ?? UNITS.at(-1);
  return `${Math.floor(seconds / size)} ${name}`;
}

export const relative = (time) => (time > now() + 1 ? `in ${age(time)}` : now() - time < 60 ? "just now" : `${age(time)} ago`);

const FULL = new Intl.DateTimeFormat([], { dateStyle: "medium", timeStyle: "medium" });
export const exactly = (time) => FULL.format(Math.min(time * 1000, 8.64e15));

export const titleOf = (info) => info.name ?? `${info.parent_id ? "Subagent" : info.forked_at ? "Fork" : "Conversation"} ${info.id}`;

/** JSON in which invisible and reordering characters are spelled out, so that it reads as it will run. */
export function plainJson(value, indent = 0) {
  const escape = (found) => found.split("").map((unit) => `\\u${unit.charCodeAt(0).toString(16).padStart(4, "0")}`).join("");
  return JSON.stringify(value, null, indent).replace(/[\p{Cf}\u007f-\u009f\u2028\u2029]/gu, escape);
}

/** A call's arguments, or metadata, on one line. */
export function gist(given) {
  const pairs = given && typeof given === "object" && !Array.isArray(given) && Object.entries(given);
  const line = pairs ? pairs.map(([name, value]) => `${plainJson(name).slice(1, -1)}: ${plainJson(value)}`).join(", ") : plainJson(given ?? null);
  return line.length > 300 ? `${line.slice(0, 300)}…` : line;
}
