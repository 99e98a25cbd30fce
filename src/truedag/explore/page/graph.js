// Draws the graph from the server's layout (in points, y upwards) and styles.

import { createHtml, createSvg, getElement, replaceContent, setAttributes } from "./dom.js";
import { fitViewport } from "./viewport.js";

const LINE_HEIGHT = 17;
const DASHES = { solid: null, dashed: "6 4", dotted: "1 4" };

export const flipY = ([x, y]) => [x, -y];

// Node elements are reused, so that a redraw between press and release does not lose a click.
const nodeGroups = new Map();

// `toggles` maps each adjustable node to whether it is adjusted for. `editor` is null outside the
// editor, and otherwise has its `selection`: a node's name, or an edge's `parent` and `node`.
export function drawGraph(layout, diagram, toggles, editor) {
  fitViewport(layout.bounds, Boolean(editor));
  const names = diagram.nodes.map(({ name }) => name);
  for (const [name, group] of nodeGroups) {
    if (!names.includes(name)) {
      group.remove();
      nodeGroups.delete(name);
    }
  }
  const container = getElement("nodes");
  diagram.nodes.forEach((node, index) => {
    if (!nodeGroups.has(node.name)) nodeGroups.set(node.name, createNodeGroup(node.name));
    const group = nodeGroups.get(node.name);
    if (container.children[index] !== group)
      container.insertBefore(group, container.children[index]);
    updateNode(group, node, layout.boxes[index], toggles, editor);
  });
  const arrows = diagram.arrows.map((arrow, index) => {
    const [parent, node] = [names[arrow.tail], names[arrow.head]];
    const attributes = { "data-tail": parent, "data-head": node };
    if (editor && arrow.constrains_rank) {
      Object.assign(attributes, {
        role: "button",
        tabindex: 0,
        "data-key": `${arrow.tail}-${arrow.head}`,
        "aria-label": `arrow from ${parent} to ${node}`,
        "aria-pressed": editor.selection?.parent === parent && editor.selection.node === node,
      });
    }
    return layout.curves[index] && createArrow(arrow, layout.curves[index], attributes);
  });
  getElement("edges").ariaHidden = !editor;
  replaceContent(getElement("edges"), arrows);
  replaceContent(getElement("legend"), diagram.legend.map(createLegendEntry));
  getElement("caption").textContent = diagram.caption;
}

export const getNodeGroup = (name) => nodeGroups.get(name);

function createNodeGroup(name) {
  return createSvg(
    "g",
    { class: "node", "data-name": name },
    createSvg("rect", { class: "target", rx: 10 }),
    createSvg("g", { class: "face" }),
    createSvg(
      "g",
      { class: "handle" },
      createSvg("circle", { r: 10 }),
      createSvg("path", { d: "M-5,0H5M1,-4L5,0L1,4" }),
    ),
  );
}

function updateNode(group, { name, label, style }, { center, width, height }, toggles, editor) {
  const [target, face, handle] = group.children;
  const isButton = Boolean(editor) || toggles.has(name);
  const isSelected = editor?.selection?.node === name && !editor.selection.parent;
  const text = label.replaceAll("_\n", "_").replaceAll("\n", " ");
  setAttributes(group, {
    transform: `translate(${flipY(center)})`,
    role: isButton ? "button" : "img",
    tabindex: isButton ? 0 : null,
    "aria-pressed": editor ? isSelected : (toggles.get(name) ?? null),
    "aria-label":
      isButton && !editor ? `adjust for ${text}` : `${text} ${style.legend_label}`.trim(),
  });
  setAttributes(target, getRectAttributes(width + 10, height + 10));
  setAttributes(handle, { transform: `translate(${width / 2 + 12},0)` });
  const lines = label.split("\n");
  face.replaceChildren(
    createShape(style, width, height),
    ...lines.map((line, index) =>
      createSvg("text", { y: (index - (lines.length - 1) / 2) * LINE_HEIGHT }, line),
    ),
  );
}

const getRectAttributes = (width, height) => ({ x: -width / 2, y: -height / 2, width, height });

function createShape(style, width, height) {
  const [x, y] = [width / 2, height / 2];
  const top = Math.max(x / 2, x - 0.7 * y); // half the length of a hexagon's upper side
  const ring = Math.min(4, y / 3);
  const createPolygon = (...points) => createSvg("polygon", { points: points.join(" ") });
  const outlines = {
    rounded: () => createSvg("rect", { ...getRectAttributes(width, height), rx: Math.min(12, y) }),
    box: () => createSvg("rect", getRectAttributes(width, height)),
    ellipse: () => createSvg("ellipse", { rx: x, ry: y }),
    ringed: () => [
      createSvg("ellipse", { rx: x, ry: y, fill: "none" }),
      createSvg("ellipse", { rx: x - ring, ry: y - ring }),
    ],
    hexagon: () => createPolygon([-x, 0], [-top, -y], [top, -y], [x, 0], [top, y], [-top, y]),
    funnel: () => createPolygon([-x, -y], [x, -y], [x - y / 2, y], [-x + y / 2, y]),
  };
  const paint = {
    fill: style.fill,
    stroke: style.stroke,
    "stroke-width": style.width,
    "stroke-dasharray": style.dashed ? DASHES.dashed : null,
  };
  return createSvg("g", paint, outlines[style.shape]());
}

function createArrow({ style, label }, curve, attributes = {}) {
  const points = curve.points.map(flipY);
  const d = `M${points[0]}C${points.slice(1).join(" ")}`;
  const [x, y] = flipY(curve.label_position ?? [0, 0]);
  return createSvg(
    "g",
    { class: "edge", "data-meaning": style.legend_label, ...attributes },
    attributes.role && createSvg("path", { d, class: "target" }),
    createSvg(
      "g",
      { stroke: style.color, "stroke-width": style.width },
      createSvg("path", {
        d,
        fill: "none",
        "stroke-dasharray": DASHES[style.line],
      }),
      curve.head_tip && createArrowhead(points.at(-1), flipY(curve.head_tip), style),
      curve.tail_tip && createArrowhead(points[0], flipY(curve.tail_tip), style),
    ),
    curve.label_position && createSvg("text", { x, y: y - 2 }, label),
  );
}

function createArrowhead([x, y], [tipX, tipY], style) {
  const angle = (Math.atan2(tipY - y, tipX - x) * 180) / Math.PI;
  return createSvg("polygon", {
    points: `-1,-4 ${Math.hypot(tipX - x, tipY - y) - 1},0 -1,4`,
    transform: `translate(${x},${y}) rotate(${angle})`,
    fill: style.hollow ? "white" : style.color,
    "stroke-width": Math.min(style.width, 1.8),
  });
}

function createLegendEntry(style) {
  const start = [style.bidirected ? -7 : -15, 0];
  const curve = {
    points: [start, start, [7, 0], [7, 0]],
    head_tip: [16, 0],
    tail_tip: style.bidirected && [-16, 0],
  };
  const sample = style.shape ? createShape(style, 28, 16) : createArrow({ style }, curve);
  return createHtml(
    "li",
    {},
    createSvg("svg", { viewBox: "-17 -10 34 20" }, sample),
    style.legend_label,
  );
}
