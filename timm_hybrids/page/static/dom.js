// Making elements. Text is only ever added as text, so no name or label can become markup.

const LARGEST_TINY = 48;

export function byId(id) {
  return document.getElementById(id);
}

export function element(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children.filter((child) => child !== null));
  return node;
}

export function button(text, onclick, className = "") {
  return element("button", { type: "button", onclick, className }, text);
}

/** A user's text, which may be long or run from right to left. */
export function name(text) {
  return element("bdi", { className: "cut", title: text }, text);
}

/** A tiny image keeps its sharp pixels. */
export function picture(src, alt = "") {
  const image = element("img", { src, alt, draggable: false });
  image.addEventListener("load", () => {
    const side = Math.max(image.naturalWidth, image.naturalHeight);
    image.classList.toggle("tiny", side <= LARGEST_TINY);
  });
  return image;
}

const drawnFrom = new WeakMap();

/** Fills `node` anew only if `facts` have changed, and keeps the focus in its place. */
export function redraw(node, facts, draw) {
  const text = JSON.stringify(facts);
  if (drawnFrom.get(node) === text) return;
  drawnFrom.set(node, text);
  const focused = [...node.querySelectorAll("button")].indexOf(document.activeElement);
  node.replaceChildren(...draw().filter((child) => child !== null));
  node.querySelectorAll("button")[focused]?.focus();
}

export function number(count) {
  return count.toLocaleString("en");
}

export function counted(count, one, many = `${one}s`) {
  return `${number(count)} ${count === 1 ? one : many}`;
}
