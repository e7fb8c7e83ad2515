// Every command, by its key and by its button.

import { accept, canUndo, giveClass, keep, skip, undo } from "./actions.js";
import { DIGITS, askForNewClass, askWhichClass } from "./classes.js";
import { byId, element, number } from "./dom.js";
import { clearSelection, focusGrid, moveCursor, selectAll, toggleSelected } from "./grid.js";
import { toast } from "./notices.js";
import { store, targets } from "./store.js";
import { toggleViewer, toggleZoom } from "./viewer.js";
import { openDoubts, openLabel, openSave, openSimilar, turnPage } from "./views.js";

function showSimilar() {
  if (store.cursor !== null) openSimilar(store.cursor);
}

// Those with `inViewer` also work on an enlarged image.
const COMMANDS = {
  accept: { key: "Enter", text: "Accept the guess", run: accept, inViewer: true },
  choose: { key: "C", text: "Choose a class by name", run: askWhichClass, inViewer: true },
  skip: { key: "S", text: "Skip", run: skip, inViewer: true },
  keep: { key: "K", text: "Keep a doubted label", run: keep, inViewer: true },
  undo: { key: "Z", text: "Undo", run: undo, inViewer: true },
  select: { key: "Space", text: "Select, to label several at once", run: toggleSelected },
  "select-all": { key: "A", text: "Select all", run: selectAll },
  unselect: { key: "Escape", text: "Select none", run: clearSelection },
  enlarge: { key: "E", text: "Enlarge", run: toggleViewer, inViewer: true },
  zoom: { key: "F", run: toggleZoom, inViewer: true },
  similar: { key: "M", text: "More like this", run: showSimilar },
  "new-class": { key: "N", text: "New class", run: askForNewClass },
  "previous-page": { key: ",", text: "Previous page", run: () => turnPage(-1) },
  "next-page": { key: ".", text: "Next page", run: () => turnPage(1) },
  "open-label": { key: "L", text: "Go to Label", run: openLabel },
  "open-check": { key: "D", text: "Go to Check, and its doubted labels", run: openDoubts },
  "open-save": { key: "V", text: "Go to Save", run: openSave },
  help: { key: "?", run: () => byId("help").showModal() },
};

const ARROWS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };

function giveClassAt(position) {
  const entry = store.state.classes[position];
  if (entry) giveClass(entry.name);
  else toast(`There is no class ${DIGITS[position]}. Press N to make one.`);
}

function keyOf(event) {
  if (event.key === " ") return "Space";
  return event.key.length === 1 ? event.key.toUpperCase() : event.key;
}

/** What this key does here, or nothing if it is the browser's. */
function actionOf(event) {
  const key = keyOf(event);
  const inViewer = byId("viewer").open;
  if (document.querySelector("dialog[open]:not(#viewer)")) return null;
  if (event.target.matches("input")) return key === "Escape" ? () => event.target.blur() : null;
  if (event.ctrlKey || event.metaKey) return key === "Z" && !event.shiftKey ? undo : null;
  if (event.altKey) return null;
  if (event.target.matches("button, summary") && ["Enter", "Space"].includes(key)) return null;
  if (key in ARROWS) {
    const scrolls = inViewer && byId("viewer-stage").matches(".actual-size");
    return scrolls ? null : () => moveCursor(...ARROWS[key], event.shiftKey && !inViewer);
  }
  if (key.length === 1 && DIGITS.includes(key)) return () => giveClassAt(DIGITS.indexOf(key));
  const command = Object.values(COMMANDS).find((one) => one.key === key);
  return command && (command.inViewer || !inViewer) ? command.run : null;
}

function onKey(event) {
  const action = store.state && actionOf(event);
  if (!action) return;
  event.preventDefault();
  // A key that is held down must not label images that nobody has seen.
  if (!event.repeat || event.key in ARROWS) action();
}

function onClick(event) {
  const source = event.target.closest("[data-command]");
  if (!source || !store.state) return;
  // Enter must go on meaning "accept", and not press this button again.
  if (byId("viewer").open) byId("viewer-stage").focus();
  else focusGrid();
  COMMANDS[source.dataset.command].run();
}

function keyLine(keys, text) {
  const shown = keys.map((key) => element("kbd", {}, key));
  return [element("dt", {}, ...shown), element("dd", {}, text)];
}

export function listen() {
  document.addEventListener("keydown", onKey);
  document.addEventListener("click", onClick);
  for (const dialog of document.querySelectorAll("dialog")) {
    dialog.addEventListener("close", focusGrid);
  }
  const explained = Object.values(COMMANDS).filter((command) => command.text);
  byId("keys").append(
    ...keyLine(["←", "↑", "↓", "→"], "Move; with Shift, select too"),
    ...keyLine(["1 … 9", "0"], "Give that class"),
    ...explained.flatMap((command) => keyLine([command.key], command.text)),
  );
}

export function drawToolbar() {
  const { kind } = store.view;
  const hasTarget = targets().length > 0;
  for (const node of byId("toolbar").querySelectorAll("button")) {
    node.disabled = node.id === "undo" ? !canUndo() : !hasTarget;
  }
  byId("keep").hidden = kind !== "doubts";
  byId("skip").hidden = kind !== "label";
  const { size } = store.selected;
  byId("selection").textContent = size ? `${number(size)} selected` : "";
}
