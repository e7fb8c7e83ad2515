// The one dialog in which the page asks something.

import { button, byId, element } from "./dom.js";
import { changed } from "./store.js";

const dialog = byId("question");

export function closeQuestion() {
  dialog.close();
}

/**
 * `onConfirm` may throw, and its message is then shown. It may return true to keep the dialog open.
 * Without a field, the focus starts on the first button, so that a stray Enter does no harm.
 */
export function ask({ title, text = "", fields = [], confirm, onConfirm, cancel = "Cancel" }) {
  const problem = element("p", { className: "problem", role: "alert" });
  const buttons = element(
    "div",
    { className: "buttons" },
    button(cancel, closeQuestion),
    confirm ? element("button", { className: "primary" }, confirm) : null,
  );
  const form = element(
    "form",
    {},
    element("h2", { id: "question-title" }, title),
    text ? element("p", { className: "quiet" }, text) : null,
    ...fields,
    problem,
    buttons,
  );
  form.addEventListener("submit", async (event) => {
    event.preventDefault();
    problem.textContent = "";
    try {
      if (!(await onConfirm())) closeQuestion();
    } catch (error) {
      problem.textContent = error.message;
    }
    changed();
  });
  dialog.replaceChildren(form);
  if (!dialog.open) dialog.showModal();
  form.querySelector("input, select, button").focus();
}
