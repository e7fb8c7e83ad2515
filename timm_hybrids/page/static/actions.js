// What the user does to images. Changes go to the server one by one, in the order of the keys.

import { counted } from "./dom.js";
import { toast } from "./notices.js";
import {
  changed,
  exchange,
  isOpen,
  load,
  openDoubt,
  proposal,
  shownRows,
  store,
  targets,
} from "./store.js";

// Each tab undoes only its own steps, and remembers them over a reload.
const STEPS_KEY = `steps of ${location.pathname}`;
const steps = JSON.parse(sessionStorage.getItem(STEPS_KEY) ?? "[]");
let queue = Promise.resolve();

function storeSteps() {
  sessionStorage.setItem(STEPS_KEY, JSON.stringify(steps));
}

export function canUndo() {
  return steps.length > 0;
}

function inTurn(task) {
  const result = queue.then(task);
  queue = result.catch(() => {});
  return result;
}

/** Resolves to the server's answer, once the state shows it. The caller draws. */
export function send(action, body = {}) {
  return inTurn(async () => {
    try {
      const answer = await exchange(action, body);
      if ("step" in answer) {
        steps.push(answer.step);
        storeSteps();
      }
      return answer;
    } catch (error) {
      await load(); // A refusal often means that this tab is behind.
      throw error;
    }
  });
}

/** To the next image that waits. After a round's last, keys do nothing until the next is there. */
function moveOn(from) {
  const rows = shownRows();
  const after = rows.slice(rows.indexOf(from) + 1);
  if (store.view.kind === "label") store.cursor = [...after, ...rows].find(isOpen) ?? null;
  else store.cursor = after.find(isOpen) ?? from;
}

/** `labels` has, for each image, the label that it will have. */
async function settle(labels, action, body, message = "") {
  const rows = [...labels.keys()];
  if (!rows.length) return;
  const changes = new Map(rows.map((row) => [row, { label: labels.get(row) }]));
  for (const [row, change] of changes) store.pending.set(row, change);
  store.selected.clear();
  moveOn(rows.at(-1));
  changed();
  try {
    await send(action, body);
    if (message) toast(message);
  } catch (error) {
    toast(error.message);
  }
  for (const [row, change] of changes) {
    if (store.pending.get(row) === change) store.pending.delete(row);
  }
  changed();
}

function labelSeen(row) {
  return (store.pending.get(row) ?? store.cards.get(row)).label;
}

function giveLabels(labels) {
  const changes = [...labels].map(([row, label]) => ({ row, label, seen: labelSeen(row) }));
  const replaced = changes.filter(({ label, seen }) => seen !== null && seen !== label).length;
  const message = replaced ? `Changed ${counted(replaced, "label")}. Z undoes it.` : "";
  settle(labels, "label", { changes }, message);
}

function leaveLabels(action, rows) {
  settle(new Map(rows.map((row) => [row, labelSeen(row)])), action, { rows });
}

export function giveClass(className, rows = targets()) {
  giveLabels(new Map(rows.map((row) => [row, className])));
}

export function accept(rows = targets()) {
  const proposed = rows.filter((row) => proposal(row) && !store.pending.has(row));
  if (!proposed.length && rows.some((row) => labelSeen(row) === null)) {
    toast("There is no guess yet. Press the digit of a class.");
  }
  giveLabels(new Map(proposed.map((row) => [row, proposal(row)])));
}

export function skip() {
  if (store.view.kind === "label") leaveLabels("skip", targets().filter(isOpen));
}

export function keep(rows = targets()) {
  leaveLabels("keep", rows.filter(openDoubt));
}

async function revert(step) {
  try {
    const { rows } = await exchange("undo", { step });
    store.selected.clear();
    store.cursor = shownRows().find((row) => rows.includes(row)) ?? store.cursor;
    toast("Undone.");
  } catch (error) {
    toast(error.message);
  }
  changed();
}

export function undoStep(step) {
  inTurn(() => revert(step));
}

export function undo() {
  inTurn(async () => {
    if (!canUndo()) return toast("There is nothing to undo.");
    const step = steps.pop();
    storeSteps();
    await revert(step);
  });
}
