// Plots of a candidate's curves: event study, discontinuity, covariate balance and survival.

import { computeTicks } from "./chart.js";
import { createHtml, createSvg } from "./dom.js";

const [WIDTH, HEIGHT] = [420, 190];
const MARGIN = { left: 48, right: 12, top: 8, bottom: 38 };
const MAX_CATEGORY_LENGTH = 12;
// Blue and vermilion mean sound and faulty on this page, so series use other Okabe-Ito colors.
const COLORS = ["#009E73", "#CC79A7", "#E69F00", "#56B4E9"];
const LABELS = {
  event_study: { title: "Effect by time since treatment", x: "time since treatment" },
  discontinuity: { title: "Outcome around the cutoff", x: "running variable" },
  balance: { title: "Standardized mean differences", x: "covariate" },
  survival: { title: "Survival", x: "time" },
};

// One figure for each kind of curve that the candidate has. True curves are dashed.
export function drawCurves(curves, trueCurves) {
  return [...new Set(curves.map(({ kind }) => kind))].map((kind) => {
    const [estimated, truths] = [curves, trueCurves].map((list) =>
      list.filter((curve) => curve.kind === kind),
    );
    return createFigure(kind, estimated, truths);
  });
}

function createScale(values, start, end) {
  const [min, max] = [Math.min(...values), Math.max(...values)];
  const padding = 0.05 * (max - min || 1);
  const axis = { low: min - padding, high: max + padding };
  const convert = (value) => start + ((end - start) * (value - axis.low)) / (axis.high - axis.low);
  return { convert, ticks: computeTicks(axis) };
}

function createFigure(kind, curves, trueCurves) {
  const all = [...curves, ...trueCurves];
  const categories = [...new Set(all.flatMap(({ x }) => x))].filter((x) => typeof x === "string");
  const toNumber = (x) => (typeof x === "string" ? categories.indexOf(x) : x);
  const xValues = categories.length ? [-0.5, categories.length - 0.5] : all.flatMap(({ x }) => x);
  const yValues = all
    .flatMap(({ y, low, high }) => [...y, ...low, ...high])
    .filter(Number.isFinite);
  const hasZeroLine = kind === "event_study" || kind === "balance";
  if (hasZeroLine || !yValues.length) yValues.push(0);
  const [left, right, bottom] = [MARGIN.left, WIDTH - MARGIN.right, HEIGHT - MARGIN.bottom];
  const xScale = createScale(xValues, left, right);
  const yScale = createScale(yValues, bottom, MARGIN.top);
  if (categories.length) {
    const length = Math.min(MAX_CATEGORY_LENGTH, Math.floor(55 / categories.length));
    const shorten = (name) => (name.length > length ? `${name.slice(0, length - 1)}…` : name);
    xScale.ticks = categories.map((name, value) => ({ value, text: shorten(name) }));
  }
  const labels = [...new Set(all.map(({ label }) => label))];
  const getColor = (label) => COLORS[labels.indexOf(label) % COLORS.length];
  const listPoints = ({ x }, y) =>
    y.flatMap((value, index) =>
      value === null ? [] : [[xScale.convert(toNumber(x[index])), yScale.convert(value)]],
    );
  const createSeries = (curve) => {
    const [points, color] = [listPoints(curve, curve.y), getColor(curve.label)];
    if (curve.is_scatter || categories.length) {
      return points.map(([cx, cy]) => createSvg("circle", { cx, cy, r: 3, fill: color }));
    }
    const band = [...listPoints(curve, curve.low), ...listPoints(curve, curve.high).reverse()];
    return [
      createSvg("polygon", { class: "band", points: band.join(" "), fill: color }),
      createSvg("polyline", { points: points.join(" "), stroke: color }),
    ];
  };
  const plot = createSvg(
    "svg",
    { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, role: "img", "aria-label": LABELS[kind].title },
    createSvg("path", { class: "axis", d: `M${left},${MARGIN.top}V${bottom}H${right}` }),
    hasZeroLine &&
      createSvg("path", { class: "axis", d: `M${left},${yScale.convert(0)}H${right}` }),
    xScale.ticks.map(({ value, text }) =>
      createSvg("text", { x: xScale.convert(value), y: bottom + 15 }, text),
    ),
    yScale.ticks.map(({ value, text }) =>
      createSvg("text", { class: "y", x: left - 5, y: yScale.convert(value) + 4 }, text),
    ),
    createSvg("text", { x: (left + right) / 2, y: HEIGHT - 5 }, LABELS[kind].x),
    curves.flatMap(createSeries),
    trueCurves.map((curve) =>
      createSvg("polyline", { class: "true", points: listPoints(curve, curve.y).join(" ") }),
    ),
  );
  const legend = [...new Set(curves.map(({ label }) => label))].map((label) =>
    createHtml("span", {}, createHtml("i", { style: { color: getColor(label) } }, "● "), label),
  );
  const truthKey = trueCurves.length > 0 && createHtml("span", {}, "╌ truth");
  const caption = createHtml(
    "figcaption",
    {},
    createHtml("b", {}, LABELS[kind].title),
    legend,
    truthKey,
  );
  return createHtml("figure", {}, caption, plot);
}
