// The graph editor's pointer and keyboard input. Every change goes through `host.applyEdit`.

import { createSvg, getElement } from "./dom.js";
import { flipY, getNodeGroup } from "./graph.js";
import { connectInspector, drawInspector } from "./inspector.js";
import { convertToGraphPoint, getViewBox } from "./viewport.js";

const DRAG_THRESHOLD_PX = 5;
const GRID = 10;
const NEW_NODE_SIZE = { width: 110, height: 60 }; // includes clearance for arrows
const KEY_STEPS = {
  ArrowLeft: [-20, 0],
  ArrowRight: [20, 0],
  ArrowUp: [0, -20],
  ArrowDown: [0, 20],
};

const graph = getElement("graph");

// `selection` is null, {node} or {parent, node}. `arrow` is null, or {parent} while adding one.
export const editor = { selection: null, arrow: null };

let host; // the page: see `connectEditor`
let drag = null;

// `page` has isEditing(), getOutline(), applyEdit(createEdit, onApplied), getRole(name),
// setRole(role, selection), getParam(name) and redraw().
export function connectEditor(page) {
  host = page;
  connectInspector(host, deleteSelection);
  const listen = (type, listener) =>
    graph.addEventListener(type, (event) => host.isEditing() && listener(event));
  listen("pointerdown", startDrag);
  listen("pointermove", continueDrag);
  listen("pointerup", finishDrag);
  listen("pointercancel", cancelDrag);
  listen("keydown", handleKey);
  const preventPanning = (event) => drag?.box && event.preventDefault();
  graph.addEventListener("touchmove", preventPanning, { passive: false });
  listen("dblclick", (event) => findItem(event.target) || addNode(convertToGraphPoint(event)));
  getElement("add-node").onclick = () => addNode(null);
  getElement("add-arrow").onclick = () => {
    editor.arrow = editor.arrow ? null : { parent: null };
    selectItem(null);
  };
}

export function resetEditor() {
  Object.assign(editor, { selection: null, arrow: null });
}

export function drawEditor() {
  const { selection } = editor;
  const { details } = host.getOutline();
  const node = details.find(({ name }) => name === selection?.node);
  const edge = node?.parents.find(({ name }) => name === selection.parent);
  if (!node || (selection.parent && !edge)) editor.selection = null;
  getElement("add-arrow").ariaPressed = Boolean(editor.arrow);
  drawInspector(editor.arrow ? null : editor.selection, node, edge, host);
}

export function getEditorHint(hasQuestion) {
  const { details } = host.getOutline();
  if (editor.arrow?.parent) return `Now choose what ${editor.arrow.parent} causes.`;
  if (editor.arrow) return "Choose the node where the arrow starts.";
  if (details.length < 2) return "Press Add node, or double-click the canvas.";
  if (details.every(({ parents }) => !parents.length)) {
    return "Press Add arrow, or drag from a node's → handle to another node.";
  }
  if (!hasQuestion) return "Select a node and mark it as the exposure, and another as the outcome.";
  return "Select a node or an arrow to change it. Press Done to adjust for nodes.";
}

function findItem(element) {
  const { name, tail, head } = element?.closest("#graph [role=button]")?.dataset ?? {};
  if (name !== undefined) return { node: name };
  return head === undefined ? null : { parent: tail, node: head };
}

function selectItem(item) {
  if (JSON.stringify(item) !== JSON.stringify(editor.selection)) editor.selection = item;
  host.redraw();
}

function activateItem(item) {
  const parent = editor.arrow?.parent;
  if (!item || item.parent) editor.arrow = null;
  else if (parent) return addEdge(parent, item.node);
  else if (editor.arrow) editor.arrow.parent = item.node;
  selectItem(item);
}

function addEdge(parent, node) {
  editor.arrow = null;
  selectItem(null);
  if (parent === node) return;
  host.applyEdit(
    () => ({ action: "add_edge", parent, node }),
    () => (editor.selection ??= { parent, node }),
  );
}

function deleteSelection() {
  const item = editor.selection;
  if (!item) return;
  getElement("add-node").focus({ preventScroll: true });
  host.applyEdit(() => ({ action: item.parent ? "delete_edge" : "delete_node", ...item }));
}

// Each node's name, center and size. A queued edit reads these only when its turn comes.
function listBoxes() {
  const { diagram, layout } = host.getOutline();
  return diagram.nodes.map(({ name }, index) => {
    const box = layout.boxes[index];
    return { ...box, name, center: flipY(box.center) };
  });
}

// Pins every node, so that moving one does not rearrange the others.
function listPositions(name, position) {
  const entries = [...listBoxes().map((box) => [box.name, box.center]), [name, position]];
  return Object.fromEntries(entries.map(([key, point]) => [key, point.map(Math.round)]));
}

// The grid point nearest to `point` at which a node of this size overlaps no other.
function findFreePosition(name, point, { width, height }, area = null) {
  const others = listBoxes().filter((box) => box.name !== name);
  const isFree = ([x, y]) =>
    others.every(
      (box) =>
        Math.abs(box.center[0] - x) > (box.width + width) / 2 + GRID ||
        Math.abs(box.center[1] - y) > (box.height + height) / 2 + GRID,
    );
  const isInside = ([x, y]) =>
    Math.abs(x - area.x - area.width / 2) < area.width / 2 - 55 &&
    Math.abs(y - area.y - area.height / 2) < area.height / 2 - 25;
  for (let radius = 0; ; radius += GRID) {
    for (const turn of [0, 9, 6, 3, 8, 10, 2, 4, 1, 5, 7, 11]) {
      const angle = (turn * Math.PI) / 6;
      const position = [point[0] + radius * Math.cos(angle), point[1] + radius * Math.sin(angle)];
      const snapped = position.map((value) => GRID * Math.round(value / GRID));
      if (isFree(snapped) && (!area || radius > area.width || isInside(snapped))) return snapped;
    }
  }
}

// Fractions of the canvas for the first nodes: a cause, an effect, and a node above both.
const DEFAULT_POSITIONS = [
  [0.2, 0.6],
  [0.8, 0.6],
  [0.5, 0.18],
  [0.5, 0.88],
];

function addNode(point) {
  let name;
  const createEdit = () => {
    const { diagram, params } = host.getOutline();
    const usedNames = [...diagram.nodes.map((node) => node.name), ...Object.keys(params)];
    const names = [..."xyzwvu", ...usedNames.map((_, index) => `v${index + 1}`)];
    name = names.find((candidate) => !usedNames.includes(candidate));
    const area = getViewBox();
    const [x, y] = DEFAULT_POSITIONS[diagram.nodes.length] ?? [0.5, 0.3];
    const center = [area.x + x * area.width, area.y + y * area.height];
    const position = point
      ? findFreePosition(name, point, { width: 54, height: 36 })
      : findFreePosition(name, center, NEW_NODE_SIZE, area);
    return { action: "add_node", node: name, positions: listPositions(name, position) };
  };
  editor.arrow = null;
  host
    .applyEdit(createEdit, () => (editor.selection = { node: name }))
    .then((isApplied) => {
      if (isApplied && matchMedia("(pointer: fine)").matches) getElement("node-name").select();
    });
}

function moveNode(name, getTarget) {
  host.applyEdit(() => {
    const box = listBoxes().find((other) => other.name === name);
    const position = findFreePosition(name, getTarget(box.center), box);
    return { action: "move_nodes", positions: listPositions(name, position) };
  });
}

function startDrag(event) {
  if (event.button !== 0 || !event.isPrimary) return;
  const item = findItem(event.target);
  const box = item && !item.parent && listBoxes().find(({ name }) => name === item.node);
  const isArrow = Boolean(
    event.target.closest(".handle") || (editor.arrow && !editor.arrow.parent),
  );
  drag = { item, box, isArrow, start: event, origin: convertToGraphPoint(event), hasMoved: false };
}

function getDraggedCenter({ box, origin }, event) {
  const point = convertToGraphPoint(event);
  return box.center.map((value, axis) => value + point[axis] - origin[axis]);
}

function continueDrag(event) {
  if (!drag?.box || !event.buttons) return;
  const distance = Math.hypot(
    event.clientX - drag.start.clientX,
    event.clientY - drag.start.clientY,
  );
  if (!drag.hasMoved && distance < DRAG_THRESHOLD_PX) return;
  drag.hasMoved = true;
  graph.setPointerCapture(event.pointerId);
  const createLine = (from, to) => createSvg("path", { d: `M${from}L${to}` });
  if (drag.isArrow) {
    getElement("preview").replaceChildren(createLine(drag.box.center, convertToGraphPoint(event)));
    return;
  }
  const center = getDraggedCenter(drag, event);
  const centers = new Map(listBoxes().map((box) => [box.name, box.center]));
  getNodeGroup(drag.box.name).setAttribute("transform", `translate(${center})`);
  const lines = [...getElement("edges").children].flatMap((edge) => {
    const { tail, head } = edge.dataset;
    if (tail !== drag.box.name && head !== drag.box.name) return [];
    edge.setAttribute("visibility", "hidden");
    return createLine(center, centers.get(tail === drag.box.name ? head : tail));
  });
  getElement("preview").replaceChildren(...lines);
}

function finishDrag(event) {
  const finished = drag;
  if (!finished) return;
  drag = null;
  if (!finished.hasMoved) {
    if (finished.isArrow && finished.box) editor.arrow ??= { parent: null };
    activateItem(finished.item);
  } else if (finished.isArrow) {
    getElement("preview").replaceChildren();
    const target = findItem(document.elementFromPoint(event.clientX, event.clientY));
    if (target && !target.parent) addEdge(finished.box.name, target.node);
  } else {
    const center = getDraggedCenter(finished, event);
    editor.selection = finished.item;
    moveNode(finished.box.name, () => center);
  }
}

function cancelDrag() {
  drag = null;
  host.redraw();
}

function handleKey(event) {
  const item = findItem(event.target);
  if (!item || event.ctrlKey || event.metaKey || event.altKey) return;
  const step = KEY_STEPS[event.key];
  if (event.key === "Enter" || event.key === " ") activateItem(item);
  else if (event.key === "Escape") activateItem(null);
  else if (event.key === "Delete" || event.key === "Backspace") {
    editor.selection = item;
    deleteSelection();
  } else if (event.key === "a" && !item.parent) {
    editor.arrow = { parent: item.node };
    selectItem(item);
  } else if (step && !item.parent) moveNode(item.node, ([x, y]) => [x + step[0], y + step[1]]);
  else return;
  event.preventDefault();
}
