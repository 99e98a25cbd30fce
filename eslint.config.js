import js from "@eslint/js";
import { defineConfig } from "eslint/config";
import globals from "globals";

const MARKUP_SINKS = ["innerHTML", "outerHTML", "insertAdjacentHTML"];

export default defineConfig({
  files: ["src/truedag/explore/page/*.js"],
  extends: [js.configs.recommended],
  languageOptions: { globals: globals.browser },
  rules: {
    eqeqeq: "error",
    "no-eval": "error",
    "no-implied-eval": "error",
    "no-new-func": "error",
    "no-shadow": "error",
    "no-var": "error",
    "prefer-const": "error",
    "no-restricted-properties": [
      "error",
      ...MARKUP_SINKS.map((property) => ({
        property,
        message: "Labels are untrusted text: create elements with dom.js.",
      })),
    ],
  },
});
