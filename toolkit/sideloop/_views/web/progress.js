// How far the model has read a long prompt. It is apart from the status, which a screen reader says at each change.

import { h, setText } from "./dom.js";

export class PromptProgress {
  bar = h("progress", { "aria-label": "Prompt read" });
  text = h("span");
  element = h("div.prompt-progress", { hidden: true }, this.bar, this.text);

  show({ progress, done }) {
    this.element.hidden = !progress || done;
    this.bar.value = progress?.fraction ?? 0;
    setText(this.text, progress?.text);
  }
}
