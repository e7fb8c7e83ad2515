// How often the guess was right on the images that were drawn at random.

import { byId, counted, element, number, redraw } from "./dom.js";
import { store } from "./store.js";

const CHART = { width: 260, height: 84, left: 34, right: 256, top: 6, bottom: 68 };

function shape(tag, attributes, ...children) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [key, value] of Object.entries(attributes)) node.setAttribute(key, value);
  node.append(...children);
  return node;
}

function percent(share) {
  return `${Math.round(100 * share)}%`;
}

function chart(curve) {
  const first = curve[0];
  const last = curve.at(-1);
  const { width, height, left, right, top, bottom } = CHART;
  const across = (right - left) / (last.labels - first.labels);
  const x = (point) => left + across * (point.labels - first.labels);
  const y = (share) => bottom - share * (bottom - top);
  const line = (shareOf) => curve.map((point) => `${x(point)},${y(shareOf(point))}`);
  const band = [...line((point) => point.high), ...line((point) => point.low).reverse()];
  const shares = line((point) => point.right / point.trials);
  const rules = [0, 0.5, 1].flatMap((share) => [
    shape("line", { class: "rule", x1: left, x2: right, y1: y(share), y2: y(share) }),
    shape("text", { x: left - 5, y: y(share) + 3, "text-anchor": "end" }, percent(share)),
  ]);
  return shape(
    "svg",
    { viewBox: `0 0 ${width} ${height}`, role: "img", "aria-label": "The share as labels grew" },
    shape("polygon", { class: "band", points: band.join(" ") }),
    ...rules,
    shape("polyline", { class: "curve", points: shares.join(" ") }),
    shape("circle", { class: "latest", cx: right, cy: y(last.right / last.trials), r: 3 }),
    shape("text", { x: left, y: height - 2 }, number(first.labels)),
    shape("text", { x: right, y: height - 2, "text-anchor": "end" }, counted(last.labels, "label")),
  );
}

function quiet(text) {
  return element("p", { className: "quiet" }, text);
}

function contents({ curve, skipped }) {
  const heading = element("h2", {}, "Right guesses");
  if (!curve.length) {
    const text = "One image in three is drawn at random. After five with a guess, you see here";
    return [heading, quiet(`${text} how often it was right.`)];
  }
  const last = curve.at(-1);
  const figure = element(
    "p",
    { className: "figure" },
    element("strong", {}, percent(last.right / last.trials)),
    element("span", { className: "quiet" }, `${percent(last.low)} to ${percent(last.high)}`),
  );
  const basis = `${last.right} of the last ${last.trials} random images, with a 95% interval.`;
  return [
    heading,
    figure,
    last.labels > curve[0].labels ? chart(curve) : null,
    quiet(skipped ? `${basis} It leaves out ${number(skipped)} that you skipped.` : basis),
  ];
}

export function drawScore() {
  const { score } = store.state;
  redraw(byId("score"), score, () => contents(score));
}
