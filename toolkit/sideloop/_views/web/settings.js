// The system prompt and the sampling settings. Only those that the user has changed are held.

import { h, iconButton } from "./dom.js";

const NUMBERS = {
  temperature: { label: "Temperature", min: 0, max: () => 2, step: 0.05, hint: "0 always takes the likeliest token" },
  top_p: { label: "Top-p", min: 0.05, max: () => 1, step: 0.05, hint: "Lower leaves out more of the unlikely tokens" },
  max_tokens: { label: "Longest reply", min: 1, max: (about) => about.context, step: 1, hint: "In tokens" },
};

export class Settings {
  inputs = [];

  constructor(choose, close) {
    const system = h("textarea", { rows: 5, dir: "auto", name: "system", placeholder: "How the model should behave" });
    system.oninput = () => choose({ system: system.value.toWellFormed() });
    this.inputs.push(system);
    const rows = Object.entries(NUMBERS).map(([name, { label, min, step, hint }]) => {
      const number = h("input", { type: "number", name, min, step: step === 1 ? 1 : "any" });
      const slider = h("input", { type: "range", name, min, step, "aria-label": `${label} slider` });
      for (const input of [number, slider]) {
        input.oninput = () => input.value !== "" && input.validity.valid && choose({ [name]: Number(input.value) });
        input.onblur = () => this.show(this.state);
        this.inputs.push(input);
      }
      return h("div.setting", {}, h("label", {}, label, number), slider, h("small", {}, hint));
    });
    const reset = () => choose(Object.fromEntries(this.inputs.map(({ name }) => [name, null])));
    this.fields = h(
      "fieldset",
      {},
      h("label.setting", {}, "System prompt", system),
      ...rows,
      h("button.outlined", { type: "button", onclick: reset }, "Reset to defaults"),
    );
    const head = h("header", {}, h("h2", {}, "Settings"), iconButton("close", "Close settings", close));
    this.element = h("aside.settings", { hidden: true, "aria-label": "Settings" }, head, this.fields);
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
      if (input !== input.getRootNode().activeElement) input.value = settings[input.name] ?? start;
    }
  }
}
