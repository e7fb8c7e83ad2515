// Talking to the server. Every address is relative, and so carries the token.

export class Offline extends Error {
  constructor() {
    super("Not saved: the command is not running any more.");
  }
}

/** Resolves to the answer, with the state after it. Without a body, it only asks for the state. */
export async function request(action, query, body) {
  const headers = { "Content-Type": "application/json" };
  const sending = body ? { method: "POST", headers, body: JSON.stringify(body) } : {};
  let response;
  try {
    response = await fetch(`${action}?${query}`, { priority: "high", ...sending });
  } catch {
    throw new Offline();
  }
  // The command was started again, with another token.
  if (response.status === 403) throw new Offline();
  if (!response.ok) throw new Error(await response.text());
  return response.json();
}
