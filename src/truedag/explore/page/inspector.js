// The form for the graph editor's selected node or arrow. Its elements are never replaced, so
// that an edit which arrives between press and release does not lose a click.

import { createHtml, getElement } from "./dom.js";

const FIELD_IDS = ["node-name", "node-type", "node-equation", "edge-coefficient"];

let displayedSelection = null;
const displayedValues = new Map();

// `host` is as in graph_editor.js. A queued edit reads the selection's name when its turn comes,
// since an earlier edit may rename the node.
export function connectInspector(host, onDelete) {
  const listen = (id, type, createFields, onApplied) => {
    const element = getElement(id);
    element.addEventListener(type, async () => {
      if (!displayedSelection || !element.reportValidity()) return;
      const [selection, fields] = [displayedSelection, createFields(element)];
      const createEdit = () => ({ ...selection, ...fields });
      const isApplied = await host.applyEdit(createEdit, () => onApplied?.(selection, fields));
      if (!isApplied && id === "node-type") element.value = displayedValues.get(id);
    });
  };
  const createToggle = (action) => (button) => ({
    action,
    value: Number(button.ariaPressed !== "true"),
  });
  listen(
    "node-name",
    "change",
    ({ value }) => ({ action: "rename_node", text: value.trim() }),
    (selection, { text }) => (selection.node = text),
  );
  listen("node-type", "change", ({ value }) => ({ action: "set_type", text: value }));
  listen("node-equation", "change", ({ value }) => ({ action: "set_equation", text: value }));
  listen("node-latent", "click", createToggle("set_latent"));
  listen("node-selected", "click", createToggle("set_selected"));
  listen("edge-coefficient", "change", (input) => ({
    action: "set_coefficient",
    value: input.valueAsNumber,
  }));
  for (const role of ["exposure", "outcome"]) {
    getElement(`node-${role}`).onclick = () => host.setRole(role, displayedSelection);
  }
  getElement("delete-selection").onclick = onDelete;
}

// `node` and `edge` are the outline's details of the selection; `edge` is undefined for a node.
export function drawInspector(selection, node, edge, host) {
  if (selection !== displayedSelection) {
    // Blurring commits a typed value to the previous selection.
    if (FIELD_IDS.includes(document.activeElement.id)) document.activeElement.blur();
    displayedValues.clear();
  }
  displayedSelection = selection;
  getElement("inspector").hidden = !selection;
  if (!selection) return;
  getElement("inspector").dataset.kind = edge ? "edge" : "node";
  if (edge) {
    const hasCoefficient = edge.coefficient !== null;
    const suffix = hasCoefficient ? "" : " has no single coefficient: edit the equation.";
    getElement("edge-name").textContent = `${edge.name} → ${node.name}${suffix}`;
    getElement("edge-coefficient").parentElement.hidden = !hasCoefficient;
    setFieldValue("edge-coefficient", edge.coefficient * (host.getParam(edge.param) ?? 1));
    return;
  }
  if (getElement("node-type").length === 1) {
    const { nodeTypes } = host.getOutline();
    getElement("node-type").prepend(...nodeTypes.map((type) => createHtml("option", {}, type)));
  }
  setFieldValue("node-name", node.name);
  setFieldValue("node-type", node.type);
  setFieldValue("node-equation", node.equation);
  getElement("node-exposure").ariaPressed = host.getRole(node.name) === "exposure";
  getElement("node-outcome").ariaPressed = host.getRole(node.name) === "outcome";
  getElement("node-latent").ariaPressed = node.isLatent;
  getElement("node-selected").ariaPressed = node.isSelected;
}

// Writing an unchanged value would discard what is being typed.
function setFieldValue(id, value) {
  if (displayedValues.get(id) !== value) getElement(id).value = value;
  displayedValues.set(id, value);
}
