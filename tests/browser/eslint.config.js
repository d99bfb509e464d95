import js from "@eslint/js";
import globals from "globals";

export default [
  js.configs.recommended,
  { rules: { eqeqeq: "error", "no-eval": "error", "no-implied-eval": "error", "prefer-const": "error" } },
  { files: ["static/*.js"], languageOptions: { globals: globals.browser } },
  // The tests pass functions to the browser.
  { files: ["*.js"], languageOptions: { globals: { ...globals.node, ...globals.browser } } },
];
