// The sampling distributions: for each true value, one histogram a candidate on a shared axis.

import { createHtml, createSvg } from "./dom.js";

const COLUMNS = ["estimate", "sd", "coverage"];
const MAX_WIDTH_RATIO = 5;
const TICK_GAP_PX = 12;

// Keyed by term. An axis is reused while it covers the data, so that ticks stay in position.
const axes = new Map();

export const resetAxes = () => axes.clear();

export function drawPanel(panel, candidates, selectedKey, onSelect) {
  const axis = chooseAxis(panel.term, ...computeExtent(panel, selectedKey));
  const toPercent = (value) => (100 * (value - axis.low)) / (axis.high - axis.low);
  const createMarker = (name, value, text) =>
    createHtml("span", { class: name, style: { left: `${toPercent(value)}%` } }, text);

  const rows = panel.rows.map((row) => {
    const candidate = candidates.find((item) => item.key === row.key);
    const button = createHtml(
      "button",
      { "data-key": `${panel.term}/${row.key}`, "aria-pressed": row.key === selectedKey },
      createHtml("span", { class: "mark" }, row.mark),
      createHtml(
        "b",
        {},
        candidate.name.split(/(?<=_)/).flatMap((part) => [part, createHtml("wbr", {})]),
      ),
      createHtml("small", {}, row.verdict),
    );
    const plot = createSvg(
      "svg",
      { viewBox: "0 0 100 1", preserveAspectRatio: "none", "aria-hidden": true },
      row.histogram && createHistogramPath(row.histogram, toPercent),
    );
    return createHtml(
      "tr",
      {
        class: `${row.status} ${row.key === selectedKey ? "selected" : ""}`,
        click: () => onSelect(row.key),
      },
      createHtml("th", { scope: "row" }, button),
      createHtml("td", { class: "plot" }, createMarker("truth", panel.truth), plot),
      COLUMNS.map((column) => {
        const label = column === "estimate" && row.isMedian ? "median" : column;
        return createHtml("td", { class: column, "data-label": label }, row[column]);
      }),
    );
  });
  const computeColumnWidth = (column) => {
    const digits = Math.max(6, ...panel.rows.map((row) => row[column].length));
    return `${0.64 * digits + 0.9}rem`;
  };
  const truthLabel = createMarker("label", panel.truth, "truth");
  if (toPercent(panel.truth) > 85) truthLabel.style.transform = "translateX(-85%)";
  const heading = createHtml(
    "tr",
    {},
    createHtml("td", {}, candidates.length > 1 && "pick a candidate"),
    createHtml("th", { class: "plot" }, truthLabel),
    COLUMNS.map((column) =>
      createHtml("th", { class: column, style: { width: computeColumnWidth(column) } }, column),
    ),
  );
  const labels = computeTicks(axis).map(({ value, text }) => createMarker("tick", value, text));
  const scale = createHtml("td", { class: "plot" }, labels);
  return createHtml(
    "table",
    {},
    createHtml("caption", {}, panel.title),
    createHtml("thead", {}, heading),
    createHtml("tbody", {}, rows),
    createHtml("tfoot", { "aria-hidden": true }, createHtml("tr", {}, createHtml("td", {}), scale)),
  );
}

// Rows far wider than the selected one are clipped, or it would be hidden by the line of the truth.
function computeExtent({ truth, rows }, selectedKey) {
  const measureWidth = ({ low, high }) => high - low;
  const selected = rows.find(({ key }) => key === selectedKey)?.histogram;
  const maxWidth = MAX_WIDTH_RATIO * (selected ? measureWidth(selected) : 0) || Infinity;
  const extremes = rows.flatMap(({ histogram }) => {
    if (!histogram) return [];
    const { counts, low, high } = histogram;
    if (measureWidth(histogram) <= maxWidth) return [low, high];
    const mode = low + ((counts.indexOf(Math.max(...counts)) + 0.5) * (high - low)) / counts.length;
    const center = truth > low && truth < high ? truth : mode;
    return [center - maxWidth / 2, center + maxWidth / 2];
  });
  return [Math.min(truth, ...extremes), Math.max(truth, ...extremes)];
}

// Keeps every k-th tick label, for the smallest k at which they do not touch.
export function hideOverlappingTicks(container) {
  for (const axis of container.querySelectorAll("tfoot .plot")) {
    const ticks = [...axis.children];
    const boxes = ticks.map((tick) => tick.getBoundingClientRect());
    const stride = ticks.findIndex((_, i) => i && boxes[i].left > boxes[0].right + TICK_GAP_PX);
    ticks.forEach((tick, index) => {
      tick.style.visibility = index % (stride < 0 ? ticks.length : stride) ? "hidden" : "";
    });
  }
}

function chooseAxis(term, low, high) {
  const size = Math.max(Math.abs(low), Math.abs(high));
  const width = high - low > 1e-9 * size ? high - low : size || 1; // ignores rounding error
  const previous = axes.get(term);
  if (
    previous &&
    previous.low <= low &&
    high <= previous.high &&
    width > 0.2 * (previous.high - previous.low)
  )
    return previous;
  const middle = (low + high) / 2;
  axes.set(term, { low: middle - 0.56 * width, high: middle + 0.56 * width });
  return axes.get(term);
}

// The histogram's outline, scaled to the height of its row.
function createHistogramPath({ counts, low, high }, toPercent) {
  const peak = Math.max(...counts);
  const getEdge = (bin) => toPercent(low + (bin * (high - low)) / counts.length);
  const steps = counts.map((count, bin) => `V${1 - count / peak}H${getEdge(bin + 1)}`);
  const d = `M${getEdge(0)},1${steps.join("")}V1`;
  return createSvg("path", { d, class: toPercent(high) - toPercent(low) < 2 ? "spike" : null });
}

export function computeTicks({ low, high }) {
  const unit = 10 ** Math.floor(Math.log10((high - low) / 5));
  const step = unit * [1, 2, 5, 10].find((digit) => (high - low) / (digit * unit) <= 5.001);
  const decimals = -Math.floor(Math.log10(step) + 1e-9);
  const isFixedPoint = decimals <= 5 && Math.max(-low, high) < 1e7;
  const ticks = [];
  for (let i = Math.ceil(low / step); i * step <= high; i++) {
    const value = Number((i * step).toPrecision(12));
    const text = isFixedPoint ? value.toFixed(Math.max(decimals, 0)) : value.toExponential();
    ticks.push({ value, text });
  }
  return ticks;
}
