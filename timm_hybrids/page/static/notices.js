// Progress, lasting problems, and short messages.

import { button, byId, counted, element, number, redraw } from "./dom.js";
import { changed, isOffline, store } from "./store.js";

const MILLISECONDS_A_LETTER = 60;
const dismissed = new Set();
let toastTimer;

export function toast(message) {
  byId("toast").textContent = message;
  clearTimeout(toastTimer);
  const time = 2000 + MILLISECONDS_A_LETTER * message.length;
  toastTimer = setTimeout(() => byId("toast").replaceChildren(), time);
}

function banner(kind, title, text, ...buttons) {
  const lead = title ? element("strong", {}, `${title} `) : null;
  return element("div", { className: `banner ${kind}` }, element("p", {}, lead, text), ...buttons);
}

function dismiss(key) {
  dismissed.add(key);
  changed();
}

function restoredBanner({ restored, table }, undoStep) {
  if (!restored || dismissed.has(restored.step)) return null;
  const text = `Another program saved a copy of ${table} that lacked them.`;
  const title = `Put back ${counted(restored.count, "label")}.`;
  const undo = () => {
    undoStep(restored.step);
    dismiss(restored.step);
  };
  const close = button("Dismiss", () => dismiss(restored.step));
  return banner("note", title, text, button("Undo", undo), close);
}

function banners(undoStep) {
  const { state, failure } = store;
  if (isOffline()) {
    const text = "The labels shown as done are on disk. Run it again, and open the new address.";
    return [banner("error", "The command has stopped.", text)];
  }
  if (failure) return [banner("error", "Something went wrong.", failure.message)];
  const { table_problem: table, learning_problem: learning } = state;
  const warnings = state.warnings.filter((text) => !dismissed.has(text));
  return [
    table && banner("error", "Labels cannot be saved just now.", table),
    learning && banner("error", "No new guesses, but you can go on labelling.", learning),
    restoredBanner(state, undoStep),
    ...warnings.map((text) => banner("note", "", text, button("Dismiss", () => dismiss(text)))),
  ];
}

export function drawBanners(undoStep) {
  const { state, failure } = store;
  const problems = [state?.table_problem, state?.learning_problem, failure?.message];
  const facts = [problems, state?.restored, state?.warnings, dismissed.size];
  redraw(byId("banners"), facts, () => banners(undoStep));
  document.body.classList.toggle("offline", isOffline());
}

export function drawProgress() {
  const { stage, done, total } = store.state.progress;
  const texts = {
    starting: "Getting ready",
    reading: `Reading ${number(done)} of ${number(total)}`,
    features: `Features ${number(done)} of ${number(total)}`,
    ready: counted(store.state.images, "image"),
  };
  const stopped = Boolean(store.state.learning_problem);
  byId("progress-text").textContent = stopped ? texts.ready : texts[stage];
  byId("progress").hidden = stopped || stage === "ready";
  byId("progress").value = total ? done / total : 0;
}
