// Starts the page, and keeps it up to date.

import { undoStep } from "./actions.js";
import { drawClasses } from "./classes.js";
import { drawToolbar, listen } from "./commands.js";
import { byId } from "./dom.js";
import { drawGrid } from "./grid.js";
import { drawBanners, drawProgress } from "./notices.js";
import { drawSave } from "./save.js";
import { drawScore } from "./score.js";
import { onChange, refresh, store } from "./store.js";
import { drawViewer } from "./viewer.js";
import { drawView } from "./views.js";

const MILLISECONDS_BETWEEN_LOOKS = 400;

function draw() {
  drawBanners(undoStep);
  if (!store.state) return;
  const { title, version, guesses_version: guessesVersion } = store.state;
  document.title = `${title} · timm-hybrids`;
  document.body.dataset.guesses = guessesVersion === version ? "current" : "stale";
  byId("title").textContent = title;
  drawProgress();
  drawView();
  drawGrid();
  drawToolbar();
  drawViewer();
  drawClasses();
  drawScore();
  drawSave();
}

async function keepLooking() {
  try {
    await refresh();
  } finally {
    setTimeout(keepLooking, MILLISECONDS_BETWEEN_LOOKS);
  }
}

onChange(draw);
listen();
keepLooking();
