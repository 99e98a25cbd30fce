// The page's state, and the actions that change it.

import { fetchInitialSpecs, isExported, postRequest } from "./backend.js";
import { resetAxes } from "./chart.js";
import { drawControls } from "./controls.js";
import { createHtml, getElement, replaceContent, saveFile } from "./dom.js";
import { showGallery } from "./gallery.js";
import { drawGraph } from "./graph.js";
import { connectEditor, drawEditor, editor, getEditorHint, resetEditor } from "./graph_editor.js";
import { clearResults, drawResults, resetVerdictHeight, showErrorBanner } from "./results.js";
import { UpdateScheduler } from "./scheduler.js";
import {
  carryOverSettings,
  createSettings,
  findRole,
  getRoles,
  updateSettingsForEdit,
} from "./settings.js";
import {
  cancelPendingWrite,
  decodeFragment,
  encodeFragment,
  listDrafts,
  writeFragment,
} from "./storage.js";
import { getEditorText, setEditorText, showErrors, watchEditor } from "./text_editor.js";
import { resetViewport } from "./viewport.js";

const USER_KEY = ""; // the key of the candidate that adjusts for the clicked nodes
const EMPTY_SPEC = "[nodes]\n";
const MAX_UNDO_STEPS = 200;

const start = await fetchInitialSpecs();
const scheduler = new UpdateScheduler(updatePage);

// The state that the URL holds, with the text editor's content.
let source; // {name, text, isExample}: the spec before any edits
let settings; // overrides of the text's values; null until the first outline
let selectedKey; // the candidate on display
let practice; // null, or {size, seed, isRevealed}
let isEditing;

let outline; // the server's description of the last valid text, with that `text`
let analysis; // with the `text` that it was computed from
let undoStack, redoStack;
let editQueue = Promise.resolve();

// ---- Navigation

function navigate(fragment, draftId) {
  history.pushState({ draftId }, "", fragment);
  openFragment();
}

function openFragment() {
  cancelPendingWrite();
  let state, failure;
  try {
    state = decodeFragment(location.hash);
  } catch (error) {
    [state, failure] = [decodeFragment(""), `The address cannot be opened: ${error.message}.`];
  }
  const { example, name, text } = state;
  const examples = isExported ? [start.spec] : start.examples;
  const isStartSpec = text === null || name === start.spec.name;
  const bundled =
    examples.find((item) => item.name === example) ??
    examples.find((item) => isStartSpec && item.text === start.spec.text);
  source = bundled ?? (isStartSpec ? start.spec : { name: name ?? "untitled", text });
  source = { ...source, isExample: Boolean(bundled) };
  if (example && example !== source.name) failure = `There is no example called ${example}.`;
  ({ settings, practice } = state);
  [selectedKey, isEditing] = [state.selectedKey ?? USER_KEY, state.isEditing && !isExported];
  [outline, analysis, undoStack, redoStack] = [null, null, [], []];
  setEditorText(text ?? source.text);
  resetEditor();
  resetViewport();

  const [draft] = location.hash || isExported ? [] : listDrafts();
  const click = () => navigate(draft.fragment, draft.draftId);
  if (failure) showNotice(failure, { isError: true });
  else if (!draft) showNotice("");
  else showNotice([`Your last draft: ${draft.title}`, createHtml("button", { click }, "Resume")]);
  requestUpdate({ specChanged: true });
}

const isEdited = () => getEditorText() !== source.text;

function saveState() {
  const defaults = outline && encodeFragment("", createSettings(outline.adjusted));
  const changes = {
    name: source.isExample ? null : source.name,
    text: source.isExample && !isEdited() ? null : getEditorText(),
    settings: settings && encodeFragment("", settings) !== defaults ? settings : null,
    selectedKey: selectedKey || null,
    practice,
    isEditing: isEditing || null,
  };
  const isDraft = isEdited() || (!source.isExample && listDrafts().some(isCurrentDraft));
  const fragment = encodeFragment(source.isExample ? source.name : "", changes);
  writeFragment(fragment, isDraft && !isExported && describeDraft());
}

const isCurrentDraft = ({ draftId }) => draftId === history.state?.draftId;

function describeDraft() {
  const names = outline?.nodes.slice(0, 4).join(", ");
  return outline?.title ? getTitle() : `${getTitle()}${names ? ` (${names})` : ""}`;
}

// An example that was typed over no longer lends its name to the page or to downloads.
function getTitle() {
  if (!source.isExample || !isEdited()) return outline?.title || source.name;
  return outline?.title === source.title
    ? `${source.title} (edited)`
    : outline?.title || "untitled";
}

function getFileStem() {
  if (!source.isExample || !isEdited()) return source.name;
  if (outline?.title === source.title) return `${source.name}-edited`;
  return (
    getTitle()
      .toLowerCase()
      .match(/[\p{L}\p{N}]+/gu)
      ?.slice(0, 8)
      .join("-") ?? "untitled"
  );
}

// ---- Requests

function requestUpdate(options = {}) {
  if (options.specChanged || options.questionChanged) resetAxes();
  getElement("results").ariaBusy = true;
  getElement("results").classList.add("pending");
  saveState();
  scheduler.requestUpdate(options);
}

const hasQuestion = () => Boolean(outline.question || (settings.exposure && settings.outcome));
const isVerdictHidden = () => Boolean(practice) && !practice.isRevealed;

function buildRequest() {
  const { n, params, adjust, ...question } = settings;
  return {
    text: outline.text,
    n: n ?? outline.n,
    params: Object.fromEntries(params),
    adjust: [...adjust],
    ...(hasQuestion() && question),
  };
}

async function updatePage(signal) {
  if (await readSpec(signal)) {
    if ((outline.runs || hasQuestion()) && !isVerdictHidden()) {
      const request = buildRequest();
      for await (const response of scheduler.streamAnalyses(request, outline.previewReplicates)) {
        if (request.text !== outline?.text || isVerdictHidden()) break;
        reportErrors(response.errors ?? []);
        if (!response.errors) analysis = { ...response, text: request.text };
        drawPage();
      }
    } else {
      analysis = null;
      reportErrors([]);
      drawPage();
    }
  }
  getElement("results").ariaBusy = scheduler.changed;
}

// Returns whether the outline now describes the editor's text.
async function readSpec(signal) {
  const text = getEditorText();
  if (outline?.text === text) return true;
  const response = await postRequest("outline", { text }, signal);
  if (signal.aborted || text !== getEditorText()) return false;
  if (response.errors) {
    reportErrors(response.errors);
    drawHeader();
    return false;
  }
  if (outline) recordUndoStep();
  setOutline({ ...response, text });
  return true;
}

function setOutline(next, nextSettings = carryOverSettings(settings, outline, next)) {
  [outline, settings] = [next, nextSettings];
  if (!outline.runs && !hasQuestion()) analysis = null;
  drawControls(outline, settings, requestUpdate);
  resetVerdictHeight();
  drawPage();
  saveState();
}

function reportErrors(errors) {
  const isTextInvalid = outline?.text !== getEditorText();
  getElement("results").classList.remove("pending");
  document.body.classList.toggle("invalid-text", isTextInvalid);
  showErrors(errors.filter((error) => error.line || isTextInvalid));
  showErrorBanner(errors.map((error) => error.message).join("\n\n"));
}

// ---- Drawing

function showNotice(content, { isError = false } = {}) {
  getElement("notice").classList.toggle("error", isError);
  replaceContent(getElement("notice"), content);
}

const getSelectedCandidate = () =>
  analysis.candidates.find(({ key }) => key === selectedKey) ?? analysis.candidates[0];

function drawHeader() {
  // The suffix is always laid out, so that the first edit does not move the graph.
  const hasOriginalTitle = source.isExample && outline?.title === source.title;
  getElement("title").textContent = hasOriginalTitle ? source.title : getTitle();
  getElement("title").className = hasOriginalTitle ? (isEdited() ? "edited" : "unedited") : "";
  getElement("lesson").textContent = outline?.lesson ?? "";
  document.title = `${getTitle()} · truedag`;
  getElement("restore").disabled =
    !(source.isExample || source.text === start.spec.text) || !isEdited();
  getElement("edit-graph").textContent = isEditing ? "Done" : "Edit graph";
  getElement("undo").disabled = !undoStack.length && outline?.text === getEditorText();
  getElement("redo").disabled = !redoStack.length;
  document.body.classList.toggle("editing", isEditing);
  document.body.classList.toggle("practicing", Boolean(practice));
}

function drawPage() {
  drawHeader();
  if (!outline) return;
  const candidate = analysis && getSelectedCandidate();
  const isCurrent = analysis?.text === outline.text;
  const adjusted = isCurrent ? candidate.adjusted : [...settings.adjust];
  const getToggles = (names = []) => new Map(names.map((name) => [name, adjusted.includes(name)]));
  const adjustable = practice ? listPracticeNodes() : analysis?.nodes;
  if (isEditing) drawEditor();
  const { layout } = isCurrent ? analysis : outline;
  const diagram = isCurrent ? candidate.diagram : markSettings(outline.diagram);
  getElement("preview").replaceChildren();
  drawGraph(layout, diagram, getToggles(adjustable), isEditing ? editor : null);
  replaceContent(
    getElement("extras"),
    [...getToggles(analysis?.extras)].map(([term, isPressed]) => {
      const click = () => toggleAdjustment(term);
      return createHtml("button", { "data-key": term, "aria-pressed": isPressed, click }, term);
    }),
  );
  getElement("hint").textContent = getHintText();
  if (practice) drawPractice(candidate);
  if (analysis) drawResults(analysis, candidate, outline.notes, selectCandidate);
  else clearResults(outline.runs ? "" : "The spec asks no question yet.", outline.notes);
}

// Before there is an analysis, the roles that only `settings` holds are styled here.
function markSettings(diagram) {
  const nodes = diagram.nodes.map((node) => {
    const role = getRole(node.name) ?? (settings.adjust.has(node.name) && "adjusted");
    return role ? { ...node, style: { ...outline.styles[role], dashed: node.style.dashed } } : node;
  });
  return { ...diagram, nodes };
}

function getHintText() {
  if (isEditing) return getEditorHint(hasQuestion());
  if (practice) return "Click the nodes that you would adjust for.";
  if (!analysis && outline.runs) return "";
  if (analysis?.candidates[0].key !== USER_KEY) {
    if (hasQuestion()) return "No plain regression answers this question. Pick a candidate.";
    return isExported ? "" : "To click nodes, choose an exposure and an outcome.";
  }
  if (analysis.extras.length) return "Click a node, or one of these terms, to adjust for it.";
  if (analysis.nodes.length) return "Click a node to adjust for it.";
  return "There is no other node to adjust for.";
}

// ---- Adjustment

// A click edits the adjustment set on display, which then becomes the user's.
function toggleAdjustment(name) {
  if (analysis && getSelectedCandidate().key !== USER_KEY) {
    settings.adjust = new Set(getSelectedCandidate().adjusted);
  }
  if (!settings.adjust.delete(name)) settings.adjust.add(name);
  selectedKey = USER_KEY;
  if (practice) practice.isRevealed = false;
  requestUpdate();
}

function selectCandidate(key) {
  selectedKey = key;
  saveState();
  drawPage();
}

function handleNodeActivation(event) {
  const name = event.target.closest(".node[role=button]")?.dataset.name;
  const isActivation = event.type === "click" || ["Enter", " "].includes(event.key);
  if (isEditing || !outline || name === undefined || !isActivation) return;
  event.preventDefault();
  toggleAdjustment(name);
}

// ---- Practice

async function startPractice(size, seed) {
  const response = await postRequest("practice", { text: "", size, seed });
  if (response.errors) return showNotice(response.errors[0].message, { isError: true });
  navigate(encodeFragment("", { name: "practice", text: response.text, practice: { size, seed } }));
}

const listPracticeNodes = () =>
  outline.details
    .filter(({ name, isLatent }) => !isLatent && !getRole(name))
    .map(({ name }) => name);

function drawPractice(candidate) {
  const adjusted = listPracticeNodes().filter((name) => settings.adjust.has(name));
  getElement("practice-size").value = practice.size;
  getElement("practice-choice").textContent = adjusted.join(", ") || "nothing";
  getElement("practice-check").hidden = Boolean(candidate);
}

// ---- Graph edits

function recordUndoStep() {
  undoStack = [...undoStack, { outline, settings: structuredClone(settings) }].slice(
    -MAX_UNDO_STEPS,
  );
  redoStack = [];
}

// Edits run one at a time, and `createEdit` is called with the previous one's result in effect.
// Resolves to whether the edit was applied.
function applyEdit(createEdit, onApplied) {
  const sendEdit = async () => {
    const text = getEditorText();
    if (text !== outline?.text) {
      showNotice("Correct the spec's text first, or press Undo.", { isError: true });
      return false;
    }
    const edit = createEdit();
    const response = await postRequest("edit", { text, edit });
    if (text !== getEditorText()) return false;
    if (response.errors) {
      showNotice(response.errors[0].message, { isError: true });
      drawPage();
      return false;
    }
    recordUndoStep();
    updateSettingsForEdit(settings, outline, edit);
    onApplied?.();
    showNotice(response.notices.join(" "));
    setEditorText(response.text);
    setOutline({ ...response.outline, text: response.text });
    requestUpdate({ specChanged: true });
    return true;
  };
  editQueue = editQueue.then(sendEdit, sendEdit);
  return editQueue;
}

const getRole = (name) => findRole(settings, outline, name);

// [question] needs both roles, so the first to be marked waits in `settings`.
function setRole(role, name) {
  const roles = getRoles(settings, outline);
  if (roles[role] === name) return;
  if (getRole(name)) roles[getRole(name)] = roles[role];
  roles[role] = name;
  if (roles.exposure && roles.outcome) {
    applyEdit(() => ({ action: "set_question", parent: roles.exposure, node: roles.outcome }));
    return;
  }
  recordUndoStep();
  setOutline(outline, Object.assign(settings, roles));
}

function restoreStep(fromStack, toStack) {
  if (!outline) return;
  // Text that never parsed is not on the stack: the first undo returns to the last valid text.
  const isTextInvalid = outline.text !== getEditorText();
  const step = isTextInvalid ? { outline, settings } : fromStack.pop();
  if (!step) return;
  if (!isTextInvalid) toStack.push({ outline, settings });
  showNotice("");
  setEditorText(step.outline.text);
  setOutline(step.outline, step.settings);
  requestUpdate({ specChanged: true });
}

// ---- Downloads

async function downloadFile(button) {
  if (!outline || button.ariaBusy === "true") return;
  const { endpoint, extension } = button.dataset;
  const name = `${getFileStem()}.${extension}`;
  button.ariaBusy = true;
  const response = await postRequest(endpoint, { ...buildRequest(), text: getEditorText() });
  button.ariaBusy = false;
  if (!response.errors) saveFile(name, response.file);
  else showNotice(`Cannot make the ${endpoint}: ${response.errors[0].message}`, { isError: true });
}

function downloadText() {
  // Text that does not parse has no known format, and .txt opens as either.
  const extension = outline?.text === getEditorText() ? outline.format : "txt";
  saveFile(`${getFileStem()}.${extension}`, getEditorText());
}

// ---- Event listeners

const getPracticeSize = () => Number(getElement("practice-size").value);
const getNextSeed = () => (isExported && practice ? practice.seed + 1 : Date.now() % 1e9);
const clickHandlers = {
  "open-gallery": () => showGallery(start, navigate),
  "open-lesson": () => navigate("#"),
  "new-graph": () =>
    navigate(encodeFragment("", { name: "untitled", text: EMPTY_SPEC, isEditing: true })),
  "open-practice": () => startPractice(getPracticeSize(), getNextSeed()),
  "practice-next": () => startPractice(getPracticeSize(), getNextSeed()),
  "practice-check": () => {
    practice.isRevealed = true;
    getElement("practice-next").focus({ preventScroll: true });
    requestUpdate();
  },
  "edit-graph": () => {
    isEditing = !isEditing;
    resetEditor();
    resetViewport();
    showNotice("");
    saveState();
    drawPage();
  },
  restore: () => navigate(source.isExample ? encodeFragment(source.name, {}) : "#"),
  reset: () => {
    if (!outline) return;
    selectedKey = USER_KEY;
    setOutline(outline, createSettings(outline.adjusted));
    requestUpdate({ questionChanged: true });
  },
  undo: () => restoreStep(undoStack, redoStack),
  redo: () => restoreStep(redoStack, undoStack),
  "save-text": downloadText,
};
for (const [id, handler] of Object.entries(clickHandlers)) getElement(id).onclick = handler;
for (const button of document.querySelectorAll("[data-endpoint]")) {
  button.onclick = () => downloadFile(button);
}
getElement("practice-size").append(
  ...start.practiceSizes.map((size) => createHtml("option", {}, String(size))),
);
getElement("practice-size").value = start.practiceSizes[1];
getElement("practice-size").onchange = clickHandlers["practice-next"];
getElement("graph").addEventListener("click", handleNodeActivation);
getElement("graph").addEventListener("keydown", handleNodeActivation);
addEventListener("keydown", (event) => {
  const isShortcut =
    (event.ctrlKey || event.metaKey) && ["z", "y"].includes(event.key.toLowerCase());
  if (!isShortcut || !isEditing || event.target.matches("input, textarea")) return;
  event.preventDefault();
  clickHandlers[event.shiftKey || event.key === "y" ? "redo" : "undo"]();
});
addEventListener("popstate", openFragment);
addEventListener("resize", resetVerdictHeight);
watchEditor(
  () => {
    showNotice("");
    saveState();
  },
  () => requestUpdate({ specChanged: true }),
);
connectEditor({
  applyEdit,
  getRole,
  setRole: (role, selection) => editQueue.then(() => setRole(role, selection.node)),
  getOutline: () => outline,
  getParam: (name) => (name ? (settings.params.get(name) ?? outline.params[name]) : null),
  isEditing: () => isEditing && Boolean(outline),
  redraw: drawPage,
});
document.body.classList.toggle("exported", isExported);
getElement("text").readOnly = isExported;
openFragment();
