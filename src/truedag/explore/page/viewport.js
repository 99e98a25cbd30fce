// The graph's visible area and zoom. Coordinates are SVG user units: points, with y downwards.

import { getElement } from "./dom.js";

const MARGIN = 12;
const EDITOR_MARGIN = 36;
const MAX_REM_PER_POINT = 0.1;
const EDITOR_MAX_SCALE = 1.1;
const READABLE_SCALE = 0.8; // pixels per point at which labels are 12 px
const ZOOM_STEP = 1.3;
const MAX_ZOOM = 8;

const graph = getElement("graph");
const scroller = getElement("scroller");

let zoom = 1;
let viewBox = null;
let fittedScale = 1;
let lastArguments = null;

export function resetViewport() {
  [zoom, viewBox] = [1, null];
}

// Shows the whole graph. The editor's canvas stays fixed for as long as it contains the graph.
export function fitViewport(bounds, isEditing) {
  lastArguments = [bounds, isEditing];
  const [left, bottom, right, top] = bounds;
  const isContained =
    viewBox &&
    viewBox.x <= left &&
    right + 2 * MARGIN <= viewBox.x + viewBox.width &&
    viewBox.y <= -top &&
    -bottom <= viewBox.y + viewBox.height;
  if (!isEditing || !isContained) {
    const margin = isEditing ? EDITOR_MARGIN : MARGIN;
    let [width, height] = [right - left + 2 * margin, top - bottom + 2 * margin];
    const rem = parseFloat(getComputedStyle(document.documentElement).fontSize);
    // A graph that would be too small to read takes more of the window's width and height.
    const mainWidth = document.querySelector("main").clientWidth;
    document.body.classList.toggle("wide", (0.46 * mainWidth) / width < READABLE_SCALE);
    const availableWidth = scroller.offsetWidth - 2;
    const readableHeight = Math.min(0.8 * innerHeight, height * READABLE_SCALE * (rem / 14));
    const availableHeight = Math.max(0.42 * innerHeight, readableHeight);
    const maxScale = isEditing ? EDITOR_MAX_SCALE * (rem / 16) : MAX_REM_PER_POINT * rem;
    fittedScale = Math.min(availableWidth / width, availableHeight / height, maxScale);
    if (isEditing) [width, height] = [availableWidth / fittedScale, availableHeight / fittedScale];
    viewBox = { x: (left + right - width) / 2, y: (-top - bottom - height) / 2, width, height };
  }
  graph.setAttribute("viewBox", `${viewBox.x} ${viewBox.y} ${viewBox.width} ${viewBox.height}`);
  graph.style.width = `${viewBox.width * fittedScale * zoom}px`;
}

export const getViewBox = () => viewBox;

export function convertToGraphPoint({ clientX, clientY }) {
  const { x, y } = new DOMPoint(clientX, clientY).matrixTransform(graph.getScreenCTM().inverse());
  return [x, y];
}

// Keeps the center of the visible area in position.
function setZoom(value) {
  if (!lastArguments) return;
  const centerX = (scroller.scrollLeft + scroller.clientWidth / 2) / scroller.scrollWidth;
  const centerY = (scroller.scrollTop + scroller.clientHeight / 2) / scroller.scrollHeight;
  zoom = Math.min(Math.max(value, 1 / 2), MAX_ZOOM);
  fitViewport(...lastArguments);
  scroller.scrollLeft = centerX * scroller.scrollWidth - scroller.clientWidth / 2;
  scroller.scrollTop = centerY * scroller.scrollHeight - scroller.clientHeight / 2;
}

function refitViewport() {
  resetViewport();
  setZoom(1);
}

getElement("zoom-in").onclick = () => setZoom(zoom * ZOOM_STEP);
getElement("zoom-out").onclick = () => setZoom(zoom / ZOOM_STEP);
getElement("zoom-fit").onclick = refitViewport;
scroller.addEventListener(
  "wheel",
  (event) => {
    if (!event.ctrlKey) return; // a trackpad's pinch also sets ctrlKey
    event.preventDefault();
    setZoom(zoom * ZOOM_STEP ** -Math.max(-1, Math.min(event.deltaY / 50, 1)));
  },
  { passive: false },
);

// A phone's keyboard and address bar change only the height, which should not reset the zoom.
let windowWidth = innerWidth;
addEventListener("resize", () => {
  if (innerWidth !== windowWidth) refitViewport();
  windowWidth = innerWidth;
});
