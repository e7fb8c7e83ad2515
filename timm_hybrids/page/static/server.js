// Talking to the server. Every address is relative, and so carries the token.

export class Offline extends Error {
  constructor() {
    super("Not saved: the command is not running any more.");
  }
}

async function answer(address, options) {
  let response;
  try {
    response = await fetch(address, { priority: "high", ...options });
  } catch {
    throw new Offline();
  }
  // The command was started again, with another token.
  if (response.status === 403) throw new Offline();
  if (!response.ok) throw new Error(await response.text());
  return response.json();
}

export function post(action, body = {}) {
  const headers = { "Content-Type": "application/json" };
  return answer(action, { method: "POST", headers, body: JSON.stringify(body) });
}

export function fetchState(rows, like) {
  const query = new URLSearchParams(rows.map((row) => ["row", row]));
  if (like !== undefined) query.set("like", like);
  return answer(`state?${query}`);
}
