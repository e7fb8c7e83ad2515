// Going from screen to screen, and the words round the grid.

import { send } from "./actions.js";
import { button, byId, counted, element, name, number, redraw } from "./dom.js";
import { focusGrid } from "./grid.js";
import { toast } from "./notices.js";
import { PAGE_SIZE, changed, listedRows, refresh, shownRows, store } from "./store.js";

async function showPage(page) {
  store.page = page;
  store.cursor = null;
  store.selected.clear();
  await refresh();
  byId("images").scrollTop = 0;
  if (store.view.kind === "save") byId("save-folder").focus();
  else focusGrid();
}

/** The server's answer to `action`, such as the rows of a class, becomes part of the view. */
async function open(view, action, body) {
  try {
    store.view = { ...view, ...(action ? await send(action, body) : {}) };
  } catch (error) {
    toast(error.message);
    return changed();
  }
  await showPage(0);
}

export const openLabel = () => open({ kind: "label" });
export const openSave = () => open({ kind: "save" });
export const openDoubts = () => open({ kind: "doubts" }, "find-doubts");
export const openClass = (name) => open({ kind: "class", name }, "list-class", { name });
export const openSimilar = (row) => open({ kind: "similar", row }, "find-similar", { row });

export function turnPage(step) {
  const page = store.page + step;
  if (page >= 0 && page * PAGE_SIZE < listedRows().length) showPage(page);
}

function labelHint({ classes, round, progress, learning_problem: problem }) {
  if (!classes.length) return "Begin by naming your classes: press N.";
  if (round.some((row) => store.cards.get(row).guess)) {
    return "Enter accepts a guess, and a digit gives another class.";
  }
  const how = "Press the digit of each image’s class.";
  if (classes.filter((entry) => entry.count).length < 2) {
    return `${how} Guesses begin once two classes have a label.`;
  }
  return problem || progress.stage === "ready" ? how : `${how} Guesses are on their way.`;
}

function headingAndHint() {
  const { state, view } = store;
  if (view.kind === "label") return ["Label these images", labelHint(state)];
  if (view.kind === "class") {
    return [view.name, `${counted(view.rows.length, "image")}. A digit gives another class.`];
  }
  if (view.kind === "doubts") {
    return ["Labels that the others contradict", "Enter takes the likelier class. K keeps yours."];
  }
  const searched = state.similar?.searched ?? state.images;
  const among = searched < state.images ? `, of the ${number(searched)} with features so far` : "";
  return ["More like the first image", `Nearest first${among}. Space selects, and a digit labels.`];
}

async function showSkipped() {
  await send("show-skipped").catch((error) => toast(error.message));
  await showPage(0);
}

function endOfLabelling({ skipped }) {
  if (skipped) {
    const again = button("Show them again", showSkipped, "primary");
    const text = `You passed over ${counted(skipped, "image")}.`;
    return { title: "Only skipped images are left", text, buttons: [again] };
  }
  const buttons = [button("Check labels", openDoubts), button("Save a model", openSave, "primary")];
  const text = "Folders inside your folder are read as classes too.";
  return { title: "Every image has a label", text, buttons };
}

function noDoubts({ is_checking: isChecking, checked, classes }) {
  if (isChecking || !checked) {
    return { title: "Checking", text: "Each label is held against all the others.", busy: true };
  }
  if (checked.error) return { title: "The labels could not be checked", text: checked.error };
  if (classes.filter((entry) => entry.count >= 3).length < 2) {
    return { title: "Too few labels to check", text: "That takes three labels in two classes." };
  }
  const text = "On a hard task few do, so look through the classes above as well.";
  return { title: "No label stands out as wrong", text };
}

function emptyState() {
  const { state, view } = store;
  if (view.kind === "label") return endOfLabelling(state);
  if (view.kind === "doubts") return noDoubts(state);
  if (view.kind === "class") {
    return { title: "No images yet", text: "Give this class to some under Label." };
  }
  if (state.learning_problem) return { title: "No search", text: "It needs the features." };
  return { title: "Searching", text: "This waits for the image’s features.", busy: true };
}

function drawEmpty() {
  const { title, text, buttons = [], busy = false } = emptyState();
  redraw(byId("empty"), [title, text], () => [
    element("h2", { className: busy ? "working" : "" }, title),
    element("p", { className: "quiet" }, text),
    element("div", { className: "row" }, ...buttons),
  ]);
}

function filter(text, isPressed, onclick) {
  const node = button(name(text), onclick);
  node.setAttribute("aria-pressed", isPressed);
  return node;
}

function drawFilters() {
  const { state, view } = store;
  const names = state.classes.map((entry) => entry.name);
  redraw(byId("filters"), [names, view.kind, view.name], () => [
    filter("Doubted labels", view.kind === "doubts", openDoubts),
    ...names.map((text) => filter(text, view.name === text, () => openClass(text))),
  ]);
}

function drawPager() {
  const pages = Math.ceil(listedRows().length / PAGE_SIZE);
  byId("pager").hidden = pages < 2;
  byId("page-number").textContent = `${store.page + 1} of ${number(pages)}`;
}

export function drawView() {
  const { kind } = store.view;
  const tab = kind === "label" || kind === "save" ? kind : "check";
  for (const id of ["label", "check", "save"]) {
    byId(`tab-${id}`).setAttribute("aria-current", id === tab);
  }
  byId("save").hidden = tab !== "save";
  byId("images").hidden = byId("toolbar").hidden = tab === "save";
  byId("filters").hidden = tab !== "check";
  if (tab === "save") return;

  const isEmpty = !shownRows().length;
  const [heading, hint] = headingAndHint();
  byId("heading").textContent = heading;
  byId("hint").textContent = hint;
  byId("heading").closest(".heading").hidden = byId("grid").hidden = isEmpty;
  byId("empty").hidden = !isEmpty;
  if (isEmpty) drawEmpty();
  drawFilters();
  drawPager();
}
