// What this tab knows: the server's latest state, and where the user is. Images go by their row.

import { Offline, request } from "./server.js";

export const PAGE_SIZE = 48;
const GOLDEN_ANGLE = 137.5;

export const store = {
  state: null,
  cards: new Map(),
  // Why there is no fresh state, or null.
  failure: null,
  // Its kind is label, doubts, class (with a name and rows), similar (with a row) or save.
  view: { kind: "label" },
  page: 0,
  cursor: null,
  selected: new Set(),
  // Images with a change that is not yet known to be on disk.
  pending: new Map(),
};

const listeners = [];

export function onChange(listener) {
  listeners.push(listener);
}

export function changed() {
  for (const listener of listeners) listener();
}

export function doubts() {
  return store.state.is_checking ? [] : (store.state.checked?.doubts ?? []);
}

export function listedRows() {
  const { state, view } = store;
  if (!state) return [];
  if (view.kind === "label") return state.round;
  if (view.kind === "doubts") return doubts().map((doubt) => doubt.row);
  if (view.kind === "similar") return state.similar?.row === view.row ? state.similar.rows : [];
  return view.rows ?? [];
}

function rowsOnPage() {
  return listedRows().slice(store.page * PAGE_SIZE, (store.page + 1) * PAGE_SIZE);
}

export function shownRows() {
  return rowsOnPage().filter((row) => store.cards.has(row));
}

/** The doubt about this image, while the user has not settled it. */
export function openDoubt(row) {
  if (store.view.kind !== "doubts") return undefined;
  const card = store.cards.get(row);
  return doubts().find((doubt) => doubt.row === row && doubt.label === card.label && !card.kept);
}

/** Whether the image still waits for the user. */
export function isOpen(row) {
  const card = store.cards.get(row);
  if (store.pending.has(row)) return false;
  if (store.view.kind === "doubts") return Boolean(openDoubt(row));
  return store.view.kind !== "label" || (card.label === null && !card.skipped);
}

/** The class that Enter would give. */
export function proposal(row) {
  const card = store.cards.get(row);
  return openDoubt(row)?.likelier ?? (card.label === null ? card.guess : null);
}

/** The selected images, or else the one under the cursor. */
export function targets() {
  const wanted = store.selected.size ? store.selected : new Set([store.cursor]);
  return shownRows().filter((row) => wanted.has(row));
}

export function hueOf(className) {
  const position = store.state.classes.findIndex((entry) => entry.name === className);
  return (175 + position * GOLDEN_ANGLE) % 360;
}

export function addressOf(size, row) {
  return `${size}/${row}?version=${store.state.pictures_version}`;
}

let lastSerial = 0;

/** Sends an action, and takes the state that comes with its answer. The caller draws. */
export async function exchange(action, body) {
  const asked = rowsOnPage();
  const query = new URLSearchParams(asked.map((row) => ["row", row]));
  if (store.view.kind === "similar") query.set("like", store.view.row);
  const { answer, state, serial } = await request(action, query, body);
  store.failure = null;
  if (serial > lastSerial) {
    lastSerial = serial;
    store.state = state;
    store.cards = new Map(state.cards.map((card) => [card.row, card]));
  }
  // The state has listed further images, whose cards are still to get.
  if (rowsOnPage().some((row) => !store.cards.has(row) && !asked.includes(row))) await load();
  return answer;
}

export async function load() {
  try {
    await exchange("state");
  } catch (error) {
    store.failure = error;
  }
}

export async function refresh() {
  await load();
  changed();
}

export function isOffline() {
  return store.failure instanceof Offline;
}
