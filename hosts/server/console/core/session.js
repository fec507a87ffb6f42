// Who is signed in, and what they have typed. A page serves one token for its whole life: any change loads it anew, so
// that nothing on the screen, in memory or under way can pass to the next person.

const stored = (name) => `repertory.${name} ${location.pathname}`;

/** Unlike `decodeURIComponent`, it takes a percent sign that starts no escape for itself. */
export const unescaped = (text) => new URLSearchParams(`=${text.replace(/[+&]/g, encodeURIComponent)}`).get("");

if (location.hash.startsWith("#token=")) {
  sessionStorage.setItem(stored("token"), unescaped(location.hash.slice(7)));
  history.replaceState(null, "", location.pathname);
}

export const token = sessionStorage.getItem(stored("token"));
export const refusal = sessionStorage.getItem(stored("refusal"));
sessionStorage.removeItem(stored("refusal"));

const blank = () => ({ owner: null, place: "", drafts: {}, edits: {}, messages: [] });

/** What outlasts a reload. Call `keep` after a change. */
export const memory = { ...blank(), ...JSON.parse(sessionStorage.getItem(stored("memory"))) };

let leaving = false;
let unsaved = false;

export function keep() {
  if (leaving) return;
  try {
    sessionStorage.setItem(stored("memory"), JSON.stringify(memory));
    unsaved = false;
  } catch {
    unsaved = true; // Storage is full, so the browser asks before the page is left.
  }
}
addEventListener("beforeunload", (event) => unsaved && !leaving && event.preventDefault());

export let me = null;

export const may = (right) => !me.read_only && (!right || me.rights.includes(right));
/** Usage is summed for the store and for tenants, and a caller without metadata is neither. */
export const hasUsage = () => oversees() || Object.keys(me.metadata).length > 0;
export const oversees = () => me.rights.includes("oversee");

/** Takes note of who the token stands for. The same person gets back what they had typed, and anybody else nothing. */
export function recognize(caller) {
  const owner = JSON.stringify([caller.name, caller.metadata]);
  if (me && owner !== memory.owner) return restart(token);
  if (!me) {
    if (owner !== memory.owner) Object.assign(memory, blank(), { owner });
    else if (memory.place && !location.hash) history.replaceState(null, "", memory.place);
    memory.place = "";
    keep();
  }
  me = caller;
}

export function signIn(given) {
  sessionStorage.setItem(stored("token"), given);
  location.reload();
}

export function signOut() {
  Object.assign(memory, blank());
  history.replaceState(null, "", location.pathname);
  restart(null);
}

export function refuse(why) {
  if (!leaving) sessionStorage.setItem(stored("refusal"), why);
  restart(null);
}

function restart(withToken) {
  if (leaving) return;
  if (memory.owner) {
    memory.place = location.hash || memory.place;
    history.replaceState(null, "", location.pathname);
  }
  keep();
  leaving = true;
  if (withToken) sessionStorage.setItem(stored("token"), withToken);
  else sessionStorage.removeItem(stored("token"));
  document.body.hidden = true;
  location.reload();
}
