// The dialog that lists the bundled examples and the user's drafts.

import { createHtml, getElement, replaceContent } from "./dom.js";
import { prefetchPreview } from "./scheduler.js";
import { deleteDraft, listDrafts } from "./storage.js";

// `onOpen(fragment, draftId)` navigates to the chosen entry.
export function showGallery({ spec, examples }, onOpen) {
  const createCard = (title, description, footer, fragment, draftId) => {
    const click = (event) => {
      event.preventDefault();
      getElement("gallery").close();
      onOpen(fragment, draftId);
    };
    const prefetch = () =>
      prefetchPreview(examples.find(({ name }) => fragment === `#${name}`)?.text);
    const attributes = { href: fragment, click, pointerenter: prefetch, focus: prefetch };
    const heading = createHtml("h3", {}, createHtml("a", attributes, title));
    return createHtml("li", {}, heading, createHtml("p", {}, description), footer);
  };
  const formatName = (name) => createHtml("code", {}, name);
  const drawDrafts = () => {
    const cards = listDrafts().map((draft) => {
      const click = () => {
        deleteDraft(draft);
        drawDrafts();
      };
      const button = createHtml(
        "button",
        { click, "aria-label": `Delete ${draft.title}` },
        "Delete",
      );
      const time = new Date(draft.time).toLocaleString();
      return createCard(draft.title, time, button, draft.fragment, draft.draftId);
    });
    replaceContent(getElement("drafts"), cards);
    getElement("drafts-section").hidden = !cards.length;
  };
  drawDrafts();
  replaceContent(
    getElement("cards"),
    !examples.some(({ text }) => text === spec.text) &&
      createCard("Your spec", "The file that this page started with.", formatName(spec.name), "#"),
    examples.map(({ name, title, lesson }) =>
      createCard(title, lesson, formatName(name), `#${name}`),
    ),
  );
  getElement("gallery").showModal();
}
