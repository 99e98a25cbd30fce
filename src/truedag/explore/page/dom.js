// Element creation. Strings become text nodes, so no label is ever parsed as markup.

const OBJECT_URL_LIFETIME_MS = 60_000;

export const getElement = (id) => document.getElementById(id);

export function createHtml(tag, attributes, ...children) {
  return populateElement(document.createElement(tag), attributes, children);
}

export function createSvg(tag, attributes, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  return populateElement(element, attributes, children);
}

function populateElement(element, attributes, children) {
  setAttributes(element, attributes);
  element.append(...children.flat().filter(Boolean));
  return element;
}

// A function value registers an event listener, and null removes the attribute.
export function setAttributes(element, attributes) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") element.addEventListener(name, value);
    else if (name === "style") Object.assign(element.style, value);
    else if (value === null) element.removeAttribute(name);
    else element.setAttribute(name, value);
  }
}

// Replaces the children of `parent`, and moves focus to the new element with the same data-key.
export function replaceContent(parent, ...children) {
  const key = parent.contains(document.activeElement) && document.activeElement.dataset.key;
  parent.replaceChildren(...children.flat().filter(Boolean));
  const keyed = [...parent.querySelectorAll("[data-key]")];
  keyed.find((element) => element.dataset.key === key)?.focus({ preventScroll: true });
}

export function saveFile(name, text) {
  const link = createHtml("a", { download: name, href: URL.createObjectURL(new Blob([text])) });
  link.click();
  setTimeout(() => URL.revokeObjectURL(link.href), OBJECT_URL_LIFETIME_MS);
}
