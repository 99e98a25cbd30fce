// The settings: the user's overrides of the values in the spec's text.

export function createSettings(adjusted = []) {
  const question = { exposure: null, outcome: null, effect: null };
  return { n: null, params: new Map(), adjust: new Set(adjusted), ...question };
}

// A setting is kept unless the new text changes the value that it overrides.
export function carryOverSettings(settings, outline, next) {
  const kept = createSettings(next.adjusted);
  if (!settings) return kept;
  const isUnchanged = (read) =>
    !outline || JSON.stringify(read(outline)) === JSON.stringify(read(next));
  if (isUnchanged(({ n }) => n)) kept.n = settings.n;
  if (isUnchanged(({ adjusted }) => adjusted)) kept.adjust = settings.adjust;
  for (const [name, value] of settings.params) {
    const isCompatible =
      Object.hasOwn(next.params, name) && next.params[name].length === value.length;
    if (isCompatible && isUnchanged(({ params }) => params[name])) kept.params.set(name, value);
  }
  if (!next.question || isUnchanged(({ question }) => question)) {
    if (next.effects.includes(settings.effect)) kept.effect = settings.effect;
    for (const role of ["exposure", "outcome"]) {
      if (next.nodes.includes(settings[role])) kept[role] = settings[role];
    }
  }
  return kept;
}

export function updateSettingsForEdit(settings, outline, { action, node, parent, text }) {
  if (action === "set_question") Object.assign(settings, { exposure: null, outcome: null });
  if (action === "set_coefficient") {
    const { parents } = outline.details.find(({ name }) => name === node);
    settings.params.delete(parents.find(({ name }) => name === parent).param);
  }
  // Deleting the exposure removes [question], but the outcome should stay marked, and conversely.
  if (action === "delete_node" && findRole(settings, outline, node))
    Object.assign(settings, getRoles(settings, outline));
  if (action === "delete_node") settings.adjust.delete(node);
  if (action !== "rename_node") return;
  if (settings.adjust.delete(node)) settings.adjust.add(text);
  for (const role of ["exposure", "outcome"]) if (settings[role] === node) settings[role] = text;
}

export const getRoles = (settings, outline) => ({
  exposure: settings.exposure ?? outline.question?.exposures[0] ?? null,
  outcome: settings.outcome ?? outline.question?.outcome ?? null,
});

export const findRole = (settings, outline, name) =>
  ["exposure", "outcome"].find((role) => getRoles(settings, outline)[role] === name);
