// A user's message and its reply, with what can be done to them.

import { copyButton, fitHeight, h, iconButton, isSubmitKey, setText, singleClick } from "./dom.js";
import { fileView } from "./files.js";
import { PromptProgress } from "./progress.js";
import { ReplyView } from "./reply.js";

export class TurnView {
  files = h("div.files");
  text = h("div.bubble", { dir: "auto" });
  editor = h("form.editor", { hidden: true });
  status = h("div.status.pulse", { role: "status" });
  progress = new PromptProgress();
  error = h("div.error", { role: "alert" });
  note = h("div.note");
  figures = h("span.figures");
  place = h("span");

  /**
   * `ask(change)` answers this turn anew, and resolves to whether that began. `step(by)` shows another version.
   * `unsentEdits` holds the text of each open editor, by the `address` that its turn was shown with.
   */
  constructor(ask, step, unsentEdits) {
    Object.assign(this, { ask, unsentEdits });
    this.reply = new ReplyView((branch) => ask({ branch }));
    const answer = () => this.turn.reply.rounds.map((round) => round.text).filter(Boolean).join("\n\n");
    this.copy = copyButton("Copy the reply", answer);
    this.retry = iconButton("retry", "Retry", singleClick(() => ask({})));
    this.tokens = iconButton("tokens", "Token probabilities", singleClick(() => {
      this.showsTokens = !this.showsTokens;
      this.show(this.turn, this.model);
    }));
    this.before = iconButton("before", "Earlier version", () => step(-1));
    this.after = iconButton("after", "Later version", () => step(1));
    this.versions = h("span.versions", {}, this.before, this.place, this.after);
    this.editButton = iconButton("edit", "Edit", () => this.edit());
    const tools = [copyButton("Copy your message", () => this.turn.text), this.editButton];
    this.shown = h("div.question", { role: "article", "aria-label": "Your message" }, this.files, this.text, h("div.actions", {}, ...tools));
    const actions = h("div.actions", {}, this.versions, this.copy, this.retry, this.tokens, this.figures);
    this.element = h("section.turn", {}, this.shown, this.editor, this.reply.element, this.status, this.progress.element, this.error, this.note, actions);
  }

  show(turn, model, address = this.address) {
    const files = JSON.stringify(turn.files.map((file) => [file.name, file.text?.length, file.thumbnail]));
    if (files !== this.shownFiles) this.files.replaceChildren(...turn.files.map(fileView));
    Object.assign(this, { turn, model, address, shownFiles: files });
    this.keepEditorWithItsVersion();
    const { reply } = turn;
    const isAsked = Boolean(turn.text || turn.files.length);
    this.shown.hidden = !isAsked || !this.editor.hidden;
    setText(this.text, turn.text);
    this.reply.show(reply, { showsTokens: this.showsTokens, canBranch: reply.model === model });
    const isAnswered = reply.rounds.some((round) => round.text || round.calls.length);
    const isSeen = isAnswered || !reply.done;
    setText(this.status, !reply.done && reply.status);
    this.progress.show(reply);
    setText(this.error, reply.error);
    setText(this.note, [reply.note, !isSeen && "Not answered, so the model will not see this message."].filter(Boolean).join(" "));
    setText(this.figures, reply.figures);
    this.copy.hidden = !reply.rounds.some((round) => round.text);
    this.retry.hidden = !isAsked || !reply.done;
    this.tokens.hidden = !reply.rounds.some((round) => round.pieces?.length);
    this.tokens.setAttribute("aria-pressed", Boolean(this.showsTokens));
    const [before, after] = [turn.versions?.before.length ?? 0, turn.versions?.after.length ?? 0];
    this.versions.hidden = !before && !after;
    setText(this.place, `${before + 1}/${before + after + 1}`);
    [this.before.disabled, this.after.disabled] = [!before, !after];
  }

  keepEditorWithItsVersion() {
    const version = JSON.stringify([this.address, this.turn.text]);
    if (version === this.version) return;
    this.version = version;
    this.editor.hidden = true;
    if (this.unsentEdits.has(version)) this.openEditor(this.unsentEdits.get(version));
  }

  edit() {
    const box = this.openEditor(this.turn.text);
    this.show(this.turn, this.model);
    box.focus();
  }

  openEditor(text) {
    const { version } = this;
    const close = () => {
      this.unsentEdits.delete(version);
      if (version === this.version) this.editor.hidden = true;
      this.show(this.turn, this.model);
    };
    const cancel = () => {
      close();
      this.editButton.focus();
    };
    const box = h("textarea", { value: text, dir: "auto", "aria-label": "Edit your message" });
    this.unsentEdits.set(version, text);
    box.oninput = () => {
      this.unsentEdits.set(version, box.value);
      fitHeight(box);
    };
    this.editor.onkeydown = (event) => {
      if (event.key !== "Escape" || event.isComposing) return;
      event.preventDefault();
      cancel();
    };
    box.onkeydown = (event) => {
      if (!isSubmitKey(event)) return;
      event.preventDefault();
      this.editor.requestSubmit();
    };
    let isSending = false;
    this.editor.onsubmit = async (event) => {
      event.preventDefault();
      if (isSending || !(box.value.trim() || this.turn.files.length)) return;
      isSending = true;
      if (await this.ask({ text: box.value.toWellFormed() })) close();
      isSending = false;
    };
    const buttons = [h("button.outlined", { type: "button", onclick: cancel }, "Cancel"), h("button.filled", {}, "Send again")];
    this.editor.replaceChildren(box, h("div", {}, ...buttons));
    this.editor.hidden = false;
    fitHeight(box);
    return box;
  }
}
