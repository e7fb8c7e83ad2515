// The words under an image: its label, a guess, or a doubt.

import { accept, keep } from "./actions.js";
import { element, name, picture } from "./dom.js";
import { addressOf, hueOf, openDoubt, store } from "./store.js";

function chip(style, className, ...children) {
  const node = element("div", { className: `chip ${style}` }, ...children);
  node.style.setProperty("--hue", hueOf(className));
  return node;
}

function clickable(node, action) {
  node.addEventListener("click", (event) => {
    event.stopPropagation();
    action();
  });
  return node;
}

/** A class beside one of its images, to compare with. */
function choice(style, lead, className) {
  const example = store.state.classes.find((entry) => entry.name === className)?.example ?? null;
  const text = element("span", { className: "cut" }, element("small", {}, lead), name(className));
  const image = example === null ? null : picture(addressOf("thumbnail", example));
  return chip(style, className, image, text);
}

function plain(...children) {
  return element("div", { className: "chip quiet" }, ...children);
}

/** One of saving, doubted, labelled, skipped, guessed and unlabelled. */
export function statusOf(row) {
  const card = store.cards.get(row);
  if (store.pending.has(row)) return "saving";
  if (openDoubt(row)) return "doubted";
  if (card.label !== null) return "labelled";
  if (card.skipped) return "skipped";
  return card.guess ? "guessed" : "unlabelled";
}

export function caption(row) {
  const card = store.cards.get(row);
  switch (statusOf(row)) {
    case "saving":
      return [plain("Saving…")];
    case "doubted":
      return [
        clickable(choice("tinted", "Labelled", card.label), () => keep([row])),
        clickable(choice("guess", "Likelier", openDoubt(row).likelier), () => accept([row])),
      ];
    case "labelled":
      return [chip("tinted", card.label, "✓", name(card.label))];
    case "skipped":
      return [plain("Skipped")];
    case "guessed":
      return [clickable(chip("guess", card.guess, name(`${card.guess}?`)), () => accept([row]))];
    default:
      return [plain(name(card.name))];
  }
}
