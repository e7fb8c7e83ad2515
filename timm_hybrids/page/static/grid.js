// The grid of images, with its cursor and its selection.

import { caption, statusOf } from "./captions.js";
import { byId, element, picture, redraw } from "./dom.js";
import { addressOf, changed, isOpen, shownRows, store } from "./store.js";
import { toggleViewer } from "./viewer.js";

const grid = byId("grid");
let cardNodes = new Map();
let lastCursor = null;
let lastRound = null;

export function toggleSelected(row = store.cursor) {
  if (row !== null && !store.selected.delete(row)) store.selected.add(row);
  changed();
}

/** Labels that are done stay out of it, so that one key cannot overwrite them all. */
export function selectAll() {
  const takesLabelled = store.view.kind !== "similar";
  const isWanted = (row) => isOpen(row) && (takesLabelled || store.cards.get(row).label === null);
  store.selected = new Set(shownRows().filter(isWanted));
  changed();
}

export function clearSelection() {
  store.selected.clear();
  changed();
}

function moveTo(row, selectsOnTheWay) {
  const rows = shownRows();
  if (selectsOnTheWay && store.cursor !== null) {
    const ends = [rows.indexOf(store.cursor), rows.indexOf(row)];
    const between = rows.slice(Math.min(...ends), Math.max(...ends) + 1);
    for (const one of between) store.selected.add(one);
  }
  store.cursor = row;
}

export function moveCursor(across, down, selectsOnTheWay) {
  const rows = shownRows();
  const columns = getComputedStyle(grid).gridTemplateColumns.split(" ").length;
  const row = rows[rows.indexOf(store.cursor) + across + down * columns];
  if (row !== undefined) moveTo(row, selectsOnTheWay);
  changed();
  focusGrid();
}

export function focusGrid() {
  if (!document.querySelector("dialog[open]")) cardNodes.get(store.cursor)?.focus();
}

function onClick(row, event) {
  moveTo(row, event.shiftKey);
  if (event.ctrlKey || event.metaKey || event.target.matches(".tick")) toggleSelected(row);
  else if (event.shiftKey) changed();
  else clearSelection();
}

function newCard(row) {
  const frame = element("div", { className: "picture", ondblclick: toggleViewer });
  const tick = element("span", { className: "tick", ariaHidden: "true" }, "✓");
  const words = element("div", { className: "caption" });
  const node = element("div", { className: "card", role: "option" }, frame, tick, words);
  node.dataset.row = row;
  node.addEventListener("click", (event) => onClick(row, event));
  return node;
}

function thumbnail(card) {
  const image = picture(addressOf("thumbnail", card.row), card.name);
  image.title = card.name;
  image.addEventListener("error", () => {
    image.replaceWith(element("p", { className: "quiet" }, "This image cannot be read."));
  });
  return image;
}

function drawCard(node, row) {
  const card = store.cards.get(row);
  const status = statusOf(row);
  const isCursor = row === store.cursor;
  node.dataset.status = status;
  node.tabIndex = isCursor ? 0 : -1;
  node.classList.toggle("cursor", isCursor);
  node.classList.toggle("settled", status !== "saving" && !isOpen(row));
  node.setAttribute("aria-selected", store.selected.has(row));
  redraw(node.querySelector(".picture"), store.state.pictures_version, () => [thumbnail(card)]);
  const classes = store.state.classes.map((entry) => [entry.name, entry.example]);
  redraw(node.querySelector(".caption"), [card, status, classes], () => caption(row));
}

function placeCursor(rows) {
  const isNewRound = store.view.kind === "label" && store.state.round_number !== lastRound;
  lastRound = store.state.round_number;
  const hasPlace = rows.includes(store.cursor) && !(isNewRound && !isOpen(store.cursor));
  if (!hasPlace) store.cursor = rows.find(isOpen) ?? (store.pending.size ? null : rows[0]) ?? null;
  store.selected = new Set(rows.filter((row) => store.selected.has(row)));
}

export function drawGrid() {
  const rows = shownRows();
  placeCursor(rows);
  grid.classList.toggle("round", store.view.kind === "label");
  grid.classList.toggle("doubts", store.view.kind === "doubts");
  cardNodes = new Map(rows.map((row) => [row, cardNodes.get(row) ?? newCard(row)]));
  redraw(grid, rows, () => [...cardNodes.values()]);
  for (const [row, node] of cardNodes) drawCard(node, row);

  const focusIsLost = document.activeElement === document.body;
  const cursorMoved = store.cursor !== lastCursor && grid.contains(document.activeElement);
  if (focusIsLost || cursorMoved) focusGrid();
  lastCursor = store.cursor;
}
