// The sliders and the question. They write to `settings`, and then call `onChange`.

import { isExported } from "./backend.js";
import { getElement, createHtml } from "./dom.js";

const SAMPLE_SIZES = [10, 100, 1000, 10000]
  .flatMap((unit) => [1, 1.2, 1.5, 2, 2.5, 3, 4, 5, 6, 8].map((digit) => Math.round(digit * unit)))
  .filter((n) => n <= 20000);

export function drawControls(outline, settings, onChange) {
  const rows = [createSampleSizeRow(outline, settings, onChange)];
  rows.push(
    ...outline.sliders.map((slider) => createParamRow(slider, outline, settings, onChange)),
  );
  getElement("sliders").replaceChildren(...rows.flat());

  const question = outline.question;
  const populateSelect = (key, options, defaultOption) => {
    const others = options.filter((option) => option !== defaultOption);
    const select = getElement(key);
    select.replaceChildren(
      createHtml("option", { value: "" }, defaultOption ?? "choose…"),
      ...others.map((option) => createHtml("option", { value: option }, option)),
    );
    select.value = settings[key] ?? "";
    select.disabled = isExported;
    select.onchange = () => {
      settings[key] = select.value || null;
      onChange({ questionChanged: true });
    };
  };
  populateSelect("effect", outline.effects, question?.effect ?? "total");
  populateSelect("exposure", outline.nodes, question?.exposures.join(" and "));
  populateSelect("outcome", outline.nodes, question?.outcome);
}

function createDiscreteScale(values, numberInput) {
  return {
    range: { min: 0, max: values.length - 1, step: 1, disabled: values.length === 1 ? "" : null },
    numberInput,
    toValue: (position) => values[position],
    toPosition: (target) => values.findLastIndex((value) => value <= target),
  };
}

// The slider for n is approximately logarithmic.
function createSampleSizeRow(outline, settings, onChange) {
  const sizes = outline.sizes ?? [...new Set([...SAMPLE_SIZES, outline.n])].sort((a, b) => a - b);
  const scale = createDiscreteScale(sizes, { min: 1, max: outline.maxRows, step: 1 });
  return createSliderRow("n", settings.n ?? outline.n, scale, (n) => {
    settings.n = n;
    onChange();
  });
}

// In an exported file, a slider has only the `values` for which there are results.
function createParamRow({ name, index, low, high, step, values }, outline, settings, onChange) {
  const getValue = () => settings.params.get(name) ?? outline.params[name];
  const scale = values
    ? createDiscreteScale(values, { step: "any" })
    : {
        range: { min: low, max: high, step },
        numberInput: { step: "any" },
        toValue: (position) => position,
        toPosition: (value) => value,
      };
  const label = index === null ? name : `${name}[${index}]`;
  return createSliderRow(label, index === null ? getValue() : getValue()[index], scale, (next) => {
    settings.params.set(name, index === null ? next : getValue().with(index, next));
    onChange();
  });
}

// A range input, and a number input that also accepts values outside the range.
function createSliderRow(name, value, scale, onValue) {
  const range = createHtml("input", { type: "range", "aria-label": name, ...scale.range });
  const numberInput = createHtml("input", {
    type: "number",
    "aria-label": `${name}, typed`,
    ...scale.numberInput,
  });
  numberInput.required = true;
  numberInput.readOnly = isExported;
  const setPosition = (next) => {
    range.value = scale.toPosition(next);
    range.setAttribute("aria-valuetext", next);
    return next;
  };
  numberInput.value = setPosition(value);
  range.oninput = () =>
    onValue((numberInput.value = setPosition(scale.toValue(range.valueAsNumber))));
  numberInput.onchange = () =>
    numberInput.reportValidity() && onValue(setPosition(numberInput.valueAsNumber));
  return [createHtml("span", { "aria-hidden": true }, name), range, numberInput];
}
