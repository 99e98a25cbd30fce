// The verdict, the distributions and the notes.

import { drawCurves } from "./curves.js";
import { drawPanel, hideOverlappingTicks } from "./chart.js";
import { getElement, createHtml, replaceContent } from "./dom.js";

const formatCount = (number) => number.toLocaleString("en");

export function drawResults(analysis, candidate, notes, onSelect) {
  const effect = analysis.panels.find((panel) => !panel.term);
  const row = effect?.rows.find((item) => item.key === candidate.key);
  const previewLabel = analysis.replicates < analysis.planned && "first look";
  const annotations = [previewLabel, row && `bias ${row.bias}`, row && `power ${row.power}`];
  drawVerdict(candidate, annotations.filter(Boolean).join(" · "));
  // Each panel's heading and axis take about the height of one row.
  const rows = analysis.panels.reduce((sum, panel) => sum + panel.rows.length + 1, -1);
  getElement("panels").style.setProperty("--rows", rows);
  replaceContent(
    getElement("panels"),
    analysis.panels.map((panel) => drawPanel(panel, analysis.candidates, candidate.key, onSelect)),
  );
  hideOverlappingTicks(getElement("panels"));
  replaceContent(getElement("curves"), drawCurves(candidate.curves, analysis.trueCurves));
  replaceContent(
    getElement("refusals"),
    analysis.refusals.map(({ name, message }) =>
      createHtml("li", {}, createHtml("b", {}, name), ` cannot answer this question: ${message}`),
    ),
  );
  getElement("advice").textContent = analysis.advice;
  getElement("size").textContent = `${analysis.size}. ${describeReplicateLimit(analysis)}`;
  drawNotes([...notes, ...analysis.notes]);
}

function drawNotes(notes) {
  replaceContent(
    getElement("notes"),
    notes.map((note) => createHtml("li", {}, note)),
  );
}

function drawVerdict({ name, call, mark, status, verdict, paths, findings }, annotation) {
  const createPathElement = (text) => createHtml("strong", { class: "path" }, text);
  const emphasizePath = (sentence) => {
    const match = paths.find((item) => sentence.includes(item));
    const start = sentence.indexOf(match);
    if (!match) return sentence;
    return [
      sentence.slice(0, start),
      createPathElement(match),
      sentence.slice(start + match.length),
    ];
  };
  const unmentionedPaths = paths.filter(
    (item) => !findings.some((sentence) => sentence.includes(item)),
  );
  const content = createHtml(
    "div",
    {},
    createHtml(
      "p",
      { class: "subject" },
      createHtml("b", {}, name),
      " ",
      createHtml("code", {}, call),
    ),
    createHtml(
      "h2",
      { class: verdict.length > 18 ? "long" : null },
      createHtml("span", { class: "mark" }, mark),
      createHtml("span", { id: "verdict-word" }, verdict),
      createHtml("small", {}, annotation),
    ),
    [...unmentionedPaths.map(createPathElement), ...findings.map(emphasizePath)].map((item) =>
      createHtml("p", {}, item),
    ),
  );
  const box = getElement("verdict");
  if (box.textContent === content.textContent) return; // avoids a repeated screen reader announcement
  box.className = status;
  box.replaceChildren(content);
  box.style.setProperty("--previous-height", `${box.offsetHeight}px`);
}

function describeReplicateLimit({ replicates, planned, requested, refinementError }) {
  if (refinementError) return `The full ${formatCount(planned)} were cancelled: ${refinementError}`;
  if (replicates < planned)
    return `This is a first look; all ${formatCount(planned)} are on their way.`;
  return planned < requested
    ? `The page runs fewer than the spec's ${formatCount(requested)}.`
    : "";
}

export function clearResults(prompt, notes) {
  for (const id of ["verdict", "panels", "curves", "refusals", "size"])
    getElement(id).replaceChildren();
  getElement("advice").textContent = prompt;
  drawNotes(notes);
}

// The verdict's height only increases until this is called, so that the chart does not shift.
export function resetVerdictHeight() {
  getElement("verdict").style.removeProperty("--previous-height");
}

// The results on display are dimmed as out of date while there is an error.
export function showErrorBanner(text) {
  getElement("problem").textContent = text;
  getElement("problem").hidden = !text;
  document.body.classList.toggle("stale", Boolean(text));
}
