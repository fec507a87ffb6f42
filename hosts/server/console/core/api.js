// The server's routes. URLs are relative, so the console works wherever the app is mounted.

import { refuse, token } from "./session.js";

export const PATIENCE = 60_000;
const SILENCE = 45_000; // Three missed heartbeats.

/** The status is 0 if there was no answer. */
class ApiError extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
    this.passing = [0, 429, 502, 503, 504].includes(status);
  }
}

export const pause = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));

export const requestId = () => crypto.getRandomValues(new BigUint64Array(2)).join("-");

/** Keeps the digits of integers that a double would round, where the browser can. */
export function parse(text) {
  if (!JSON.rawJSON || !/\d{16}/.test(text)) return JSON.parse(text);
  return JSON.parse(text, (key, value, { source }) => (/^-?\d{16,}$/.test(source) ? JSON.rawJSON(source) : value));
}

/** A path with those of the parameters that have a value. A list repeats its name. */
export function withQuery(path, parameters) {
  const pairs = Object.entries(parameters).flatMap(([name, value]) => [value].flat().filter(Boolean).map((each) => [name, each]));
  return pairs.length ? `${path}${path.includes("?") ? "&" : "?"}${new URLSearchParams(pairs)}` : path;
}

async function request(path, body, signal) {
  const headers = { Authorization: `Bearer ${token}` };
  const post = body && { method: "POST", body: JSON.stringify(body) };
  const response = await fetch(`v1/${path}`, { headers, signal, ...post }).catch(unreachable);
  if (response.ok) return response;
  const problem = await response.json().catch(() => null);
  const error = new ApiError(response.status, problem?.error?.message ?? `The server answered ${response.status}.`);
  if (response.status === 401) refuse(error.message);
  throw error;
}

function unreachable() {
  throw new ApiError(0, "The server cannot be reached.");
}

/** A GET, or with a body a POST. */
export async function call(path, body) {
  const response = await request(path, body, AbortSignal.timeout(SILENCE));
  return parse(await response.text().catch(unreachable));
}

/** A call that is safe to repeat, and so rides out a restart of the server. */
export async function insist(path, body, deadline = Date.now() + PATIENCE) {
  for (;;) {
    try {
      return await call(path, body);
    } catch (error) {
      if (!error.passing || Date.now() > deadline) throw error;
      await pause(500);
    }
  }
}

/** Follows a view until `signal` aborts. Each connection starts with a whole view, so reconnecting needs no memory. */
export async function watch(path, signal, onView, onAway) {
  let delay = 100;
  while (!signal.aborted) {
    try {
      let view;
      for await (const data of events(path, signal)) {
        if (data.error) break; // Connecting again tells whether it lasts.
        view = data.ops ? data.ops.reduce((value, [name, at, ...rest]) => changed(value, name, at, rest), view) : data.view;
        if (!signal.aborted) onView(view, data.ops);
        delay = 100;
      }
      unreachable();
    } catch (error) {
      if (signal.aborted) return;
      if (!error.passing) throw error;
      onAway(error);
    }
    await pause(delay * (1 + Math.random()));
    delay = Math.min(2 * delay, 1500);
  }
}

// EventSource cannot send a header, and a token in a URL would end up in logs.
async function* events(path, signal) {
  const stop = new AbortController();
  let timer = setTimeout(() => stop.abort(), SILENCE);
  try {
    const response = await request(path, null, AbortSignal.any([signal, stop.signal]));
    const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
    for (let rest = ""; ; ) {
      const { value, done } = await reader.read().catch(unreachable);
      if (done) return;
      clearTimeout(timer);
      timer = setTimeout(() => stop.abort(), SILENCE);
      const lines = value.split("\n");
      lines[0] = rest + lines[0];
      rest = lines.pop();
      for (const line of lines) if (line.startsWith("data:")) yield parse(line.slice(5));
    }
  } finally {
    clearTimeout(timer);
    stop.abort();
  }
}

/** One operation of a conversation's view. What it does not touch keeps its identity. */
function changed(value, name, [step, ...deeper], given) {
  if (step === undefined) {
    if (name === "set") return given[0];
    if (name === "append") return value + given[0];
    const [index, count, inserted] = given;
    return value.slice(0, index).concat(inserted, value.slice(index + count));
  }
  const inner = changed(value[step], name, deeper, given);
  return Array.isArray(value) ? value.with(step, inner) : { ...value, [step]: inner };
}
