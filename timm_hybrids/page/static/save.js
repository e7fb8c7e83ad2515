// The screen on which the model is saved.

import { send } from "./actions.js";
import { byId, counted, element, redraw } from "./dom.js";
import { toast } from "./notices.js";
import { ask } from "./question.js";
import { changed, store } from "./store.js";

const folder = byId("save-folder");
let refusal = "";

function askToReplace(out) {
  ask({
    title: "Replace what is there?",
    text: `${out} is not empty. A model in it will be replaced; other files stay.`,
    confirm: "Replace",
    async onConfirm() {
      await send("save", { out, replace: true });
    },
  });
}

byId("save-form").addEventListener("submit", async (event) => {
  event.preventDefault();
  refusal = "";
  const out = folder.value;
  try {
    const { started } = await send("save", { out, replace: false });
    if (!started) askToReplace(out);
  } catch (error) {
    refusal = error.message;
  }
  changed();
});

byId("copy-command").addEventListener("click", () => {
  navigator.clipboard.writeText(byId("predict-command").textContent).then(
    () => toast("Copied."),
    () => toast("The browser refused to copy. Select the command instead."),
  );
});

function summary(used, labelled) {
  if (used.length < 2) return "A model needs labels of two classes or more. Label some first.";
  const basis = `${counted(labelled, "label")} of ${counted(used.length, "class", "classes")}`;
  return `It learns from your ${basis}, and is saved as a timm model in a Hub folder.`;
}

export function drawSave() {
  const { saving, classes, labelled } = store.state;
  const used = classes.filter((entry) => entry.count);
  folder.defaultValue = saving.usual_output;
  byId("save-summary").textContent = summary(used, labelled);
  byId("save-button").disabled = saving.is_running || used.length < 2;
  byId("save-running").hidden = !saving.is_running;
  byId("save-error").textContent = refusal || saving.result?.error || "";
  byId("saved").hidden = !saving.command;
  if (!saving.command) return;

  const { score, notes } = saving.result;
  redraw(byId("predict-command"), saving.command, () => [saving.command]);
  byId("saved-details").hidden = !score;
  redraw(byId("saved-score"), score, () => [score]);
  redraw(byId("saved-notes"), notes, () => notes.map((note) => element("li", {}, note)));
}
