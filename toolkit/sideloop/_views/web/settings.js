// The system prompt and the sampling settings. Only those that the user has changed are held.

import { h, iconButton, setText } from "./dom.js";

const NUMBERS = {
  temperature: { label: "Temperature", min: 0, max: () => 2, step: 0.05, hint: "0 always takes the likeliest token" },
  top_p: { label: "Top-p", min: 0.05, max: () => 1, step: 0.05, hint: "Lower leaves out more of the unlikely tokens" },
  max_tokens: { label: "Longest reply", min: 1, max: (about) => about.context, step: 1, hint: "In tokens" },
};

export class Settings {
  inputs = [];
  problems = [];
  shown = new Map(); // by input, its setting's value when it was last shown
  atFocus = null; // the choice that the field with the focus had before any typing, or null for its default

  constructor(choose, close) {
    const system = h("textarea", { rows: 5, dir: "auto", name: "system", placeholder: "How the model should behave" });
    system.oninput = () => choose({ system: system.value.toWellFormed() });
    this.inputs.push(system);
    const rows = Object.entries(NUMBERS).map(([name, { label, min, step, hint }]) => {
      const number = h("input", { type: "number", name, min, step: step === 1 ? 1 : "any" });
      const slider = h("input", { type: "range", name, min, step, "aria-label": `${label} slider` });
      const problem = h("div.error", { role: "alert", hidden: true });
      const take = (input) => {
        const isValid = input.value !== "" && input.validity.valid;
        choose({ [name]: isValid ? Number(input.value) : this.atFocus }); // the 2 of a 2.5 has been taken by now
        const range = `a ${step === 1 ? "whole " : ""}number from ${number.min} to ${Number(number.max).toLocaleString("en")}`;
        const held = this.atFocus ?? this.state.about.settings[name];
        setText(problem, !isValid && `${label} takes ${range}, so it stays at ${held}.`);
      };
      for (const input of [number, slider]) {
        input.onfocus = () => (this.atFocus = this.state.settings[name] ?? null);
        input.oninput = () => take(input);
        input.onblur = () => this.show(this.state);
        this.inputs.push(input);
      }
      this.problems.push(problem);
      return h("div.setting", {}, h("label", {}, label, number), slider, h("small", {}, hint), problem);
    });
    const reset = () => {
      for (const problem of this.problems) setText(problem, "");
      choose(Object.fromEntries(this.inputs.map(({ name }) => [name, null])));
    };
    this.fields = h(
      "fieldset",
      {},
      h("label.setting", {}, "System prompt", system),
      ...rows,
      h("button.outlined", { type: "button", onclick: reset }, "Reset to defaults"),
    );
    this.closeButton = iconButton("close", "Close settings", close);
    const head = h("header", {}, h("h2", {}, "Settings"), this.closeButton);
    this.element = h("aside.settings", { hidden: true, tabIndex: -1, "aria-label": "Settings" }, head, this.fields);
  }

  show(state) {
    const { about, settings } = (this.state = state);
    this.fields.disabled = !about;
    for (const input of about ? this.inputs : []) {
      const start = about.settings[input.name];
      if (NUMBERS[input.name]) {
        input.max = Math.max(NUMBERS[input.name].max(about), start);
        input.min = Math.min(NUMBERS[input.name].min, start);
      }
      // The field with the focus is left as it is typed, unless another tab changes its setting meanwhile.
      const value = settings[input.name] ?? start;
      const isChangedElsewhere = value !== this.shown.get(input) && !document.hasFocus();
      const hasFocus = input === input.getRootNode().activeElement;
      if (isChangedElsewhere || !hasFocus) input.value = value;
      if (isChangedElsewhere && hasFocus) this.atFocus = settings[input.name] ?? null;
      this.shown.set(input, value);
    }
  }
}
