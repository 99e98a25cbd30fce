// The spec's text area, over a per-line copy that shows line numbers and error highlights.

import { getElement, createHtml } from "./dom.js";

const DEBOUNCE_MS = 300;

const textArea = getElement("text");

// `onInput` runs on each change, and `onEdit` after typing pauses.
export function watchEditor(onInput, onEdit) {
  let timer;
  textArea.addEventListener("input", () => {
    drawLines([]);
    onInput();
    clearTimeout(timer);
    timer = setTimeout(onEdit, DEBOUNCE_MS);
  });
}

export const getEditorText = () => textArea.value;

export function setEditorText(text) {
  textArea.value = text;
  showErrors([]);
}

export function showErrors(errors) {
  drawLines(errors.map((error) => error.line));
  textArea.setAttribute("aria-invalid", errors.length > 0);
  getElement("errors").replaceChildren(
    ...errors.map(({ message, line }) =>
      createHtml(
        "li",
        {},
        createHtml("pre", {}, message),
        line && createHtml("button", { click: () => moveCursorToLine(line) }, `Go to line ${line}`),
      ),
    ),
  );
}

function drawLines(invalidLines) {
  const lines = document.createDocumentFragment();
  textArea.value.split("\n").forEach((line, i) => {
    lines.append(
      createHtml("div", { class: invalidLines.includes(i + 1) ? "invalid" : null }, line || " "),
    );
  });
  getElement("lines").replaceChildren(lines);
}

function moveCursorToLine(line) {
  const end = textArea.value.split("\n").slice(0, line).join("\n").length;
  textArea.focus({ preventScroll: true });
  textArea.setSelectionRange(end, end);
  getElement("lines").children[line - 1]?.scrollIntoView({ block: "nearest" });
}
