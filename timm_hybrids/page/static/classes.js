// The list of classes, and the dialogs in which they are made, renamed and merged.

import { giveClass, send } from "./actions.js";
import { button, byId, counted, element, name, number, picture, redraw } from "./dom.js";
import { focusGrid } from "./grid.js";
import { toast } from "./notices.js";
import { ask, closeQuestion } from "./question.js";
import { addressOf, changed, hueOf, store, targets } from "./store.js";
import { openClass } from "./views.js";

export const DIGITS = "1234567890";

function nameField(value = "") {
  return element("input", { value, ariaLabel: "Name of the class", autocomplete: "off" });
}

function classField(classes) {
  const options = classes.map((entry) => element("option", { value: entry.name }, entry.name));
  const size = Math.min(10, Math.max(2, classes.length));
  const field = element("select", { ariaLabel: "Class", required: true, size }, ...options);
  field.addEventListener("keydown", (event) => {
    if (event.key !== "Enter") return;
    event.preventDefault();
    field.form.requestSubmit();
  });
  return field;
}

export function askForNewClass() {
  const field = nameField();
  ask({
    title: "New class",
    text: "Enter adds it, and then you can name the next. Esc ends.",
    fields: [field],
    confirm: "Add",
    cancel: "Done",
    async onConfirm() {
      const typed = field.value;
      if (!typed.trim()) return false;
      field.value = "";
      field.focus();
      try {
        await send("add-class", { name: typed });
      } catch (error) {
        field.value ||= typed;
        throw error;
      }
      return true;
    },
  });
}

/** For classes beyond the ten digits. Typing finds one, and never makes one. */
export function askWhichClass() {
  const rows = targets();
  if (!rows.length || !store.state.classes.length) return;
  const field = classField(store.state.classes);
  ask({
    title: `A class for ${counted(rows.length, "image")}`,
    text: "Type the first letters, or use the arrows.",
    fields: [field],
    confirm: "Label",
    onConfirm: () => giveClass(field.value, rows.filter((row) => store.cards.has(row))),
  });
}

function followClass(old, now) {
  if (store.view.name === old) openClass(now);
}

function askForNewName(entry) {
  const field = nameField(entry.name);
  ask({
    title: `Rename ${entry.name}`,
    text: `This changes ${counted(entry.count, "label")} in ${store.state.table}.`,
    fields: [field],
    confirm: "Rename",
    async onConfirm() {
      const position = store.state.classes.findIndex((other) => other.name === entry.name);
      await send("rename-class", { name: entry.name, to: field.value });
      followClass(entry.name, store.state.classes[position].name);
    },
  });
  field.select();
}

function askWhereToMerge(entry) {
  const field = classField(store.state.classes.filter((other) => other.name !== entry.name));
  ask({
    title: `Merge ${entry.name} into…`,
    text: `This changes ${counted(entry.count, "label")} in ${store.state.table}. Z undoes it.`,
    fields: [field],
    confirm: "Merge",
    async onConfirm() {
      await send("merge-class", { name: entry.name, into: field.value });
      followClass(entry.name, field.value);
    },
  });
}

async function remove(entry) {
  closeQuestion();
  await send("remove-class", { name: entry.name }).catch((error) => toast(error.message));
  changed();
}

function askWhatToDo(entry) {
  const showAll = () => {
    closeQuestion();
    openClass(entry.name);
  };
  const canMerge = entry.count && store.state.classes.length > 1;
  const choices = element(
    "div",
    { className: "choices" },
    entry.count ? button(`Show its ${counted(entry.count, "image")}`, showAll) : null,
    button("Rename…", () => askForNewName(entry)),
    canMerge ? button("Merge into another class…", () => askWhereToMerge(entry)) : null,
    entry.count ? null : button("Remove", () => remove(entry)),
  );
  ask({ title: entry.name, fields: [choices], cancel: "Close" });
}

// Kept from one drawing of the list to the next, so that they do not flicker.
const examples = new Map();

function exampleOf(entry) {
  if (entry.example === null) return element("span", { className: "blank" });
  const address = addressOf("thumbnail", entry.example);
  if (!examples.has(address)) examples.set(address, picture(address));
  return examples.get(address);
}

function classItem(entry, position) {
  const digit = element("kbd", { className: "tinted" }, DIGITS[position] ?? "C");
  digit.style.setProperty("--hue", hueOf(entry.name));
  const give = () => {
    giveClass(entry.name);
    focusGrid();
  };
  const count = element("span", { className: "quiet" }, number(entry.count));
  const main = button(digit, give, "plain give");
  main.append(exampleOf(entry), name(entry.name), count);
  const more = button("⋯", () => askWhatToDo(entry), "plain more");
  more.ariaLabel = `Show, rename or merge ${entry.name}`;
  return element("li", {}, main, more);
}

export function drawClasses() {
  const { classes, labelled, pictures_version: version } = store.state;
  redraw(byId("classes"), [classes, version], () => classes.map(classItem));
  byId("labelled").textContent = `${number(labelled)} labelled`;
  byId("new-class").classList.toggle("primary", classes.length < 2);
}
