// Runs scenarios against the server that test_official_clients.py has started, and prints the name of each that passes.
import { once } from "node:events";

export const url = process.argv[2];
export const headers = { Authorization: "Bearer ada" };

export async function get(path) {
  return (await fetch(`${url}${path}`, { headers })).json();
}

export function post(path) {
  return fetch(`${url}${path}`, { method: "POST", headers });
}

export async function killAndRestartServer() {
  console.log("kill");
  await once(process.stdin, "data");
}

export async function run(scenarios) {
  for (const [name, scenario] of Object.entries(scenarios)) {
    await scenario(name);
    console.log(name);
  }
  process.exit(0);
}
