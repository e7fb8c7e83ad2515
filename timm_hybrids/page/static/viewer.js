// The image under the cursor, enlarged. The keys that label and move go on working.

import { byId, element, picture, redraw } from "./dom.js";
import { addressOf, changed, proposal, store } from "./store.js";

const viewer = byId("viewer");
const stage = byId("viewer-stage");

export function toggleViewer() {
  if (viewer.open) viewer.close();
  else if (store.cursor !== null) {
    store.selected.clear(); // A digit must mean the image that is seen.
    viewer.showModal();
  }
  changed();
}

export function toggleZoom() {
  stage.classList.toggle("actual-size");
  changed();
}

function fullImage(card) {
  const image = picture(addressOf("image", card.row), card.name);
  image.addEventListener("load", changed);
  image.addEventListener("error", () => {
    image.replaceWith(element("p", { className: "quiet" }, "This image cannot be read."));
  });
  return image;
}

function facts(card) {
  const image = stage.querySelector("img");
  const size = image?.naturalWidth && `${image.naturalWidth} × ${image.naturalHeight}`;
  const label = card.label && `✓ ${card.label}`;
  const guess = proposal(card.row) && `${proposal(card.row)}?`;
  return [size, label, guess].filter(Boolean).join(" · ");
}

export function drawViewer() {
  if (!viewer.open) return;
  const card = store.cards.get(store.cursor);
  if (!card) {
    if (!store.pending.size) viewer.close();
    return;
  }
  redraw(stage, addressOf("image", card.row), () => [fullImage(card)]);
  byId("viewer-name").textContent = card.name;
  byId("viewer-facts").textContent = facts(card);
  const isActual = stage.classList.contains("actual-size");
  byId("zoom").lastChild.textContent = isActual ? "Fit the window" : "Actual size";
}
