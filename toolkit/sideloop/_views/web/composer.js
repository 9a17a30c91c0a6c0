// The box in which a message is written, and its files. A message stays here until its reply has begun.

import { fitHeight, h, icon, iconButton, isSubmitKey, setText, singleClick } from "./dom.js";
import { ConnectionError } from "./errors.js";
import { chipNote } from "./files.js";

const DOUBLE_TAP_MS = 500;

function base64Of(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result.replace(/^data:.*?(?:base64,|$)/s, ""));
    reader.onerror = () => reject(new Error(`${file.name} could not be read.`));
    reader.readAsDataURL(file);
  });
}

export class Composer {
  attached = []; // each has a `name` and the browser's File as its `source`, and a `file` once it has been `read`
  tray = h("div.tray", { hidden: true });
  problem = h("div.error", { role: "alert", hidden: true });
  box = h("textarea", { rows: 1, dir: "auto", placeholder: "Send a message", "aria-label": "Message" });
  picker = h("input", { type: "file", multiple: true, hidden: true });
  meter = h("span.meter", { role: "meter", "aria-label": "Context used" });
  used = h("span");
  context = h("span.context", {}, this.meter, this.used);

  constructor(actions, ask) {
    Object.assign(this, { actions, ask });
    this.attach = iconButton("attach", "Attach a file", () => this.picker.click());
    const think = () => actions.choose({ thinking: this.thinking.getAttribute("aria-checked") !== "true" });
    this.thinking = h("button.switch", { type: "button", role: "switch", onclick: think }, icon("think"), "Think");
    // Stop takes Send's place. Some touch screens count no clicks, so there only its time gives a double tap away.
    let sentAt = -Infinity;
    const send = ({ timeStamp }) => {
      sentAt = timeStamp;
      this.send();
    };
    const stop = ({ timeStamp }) => timeStamp - sentAt > DOUBLE_TAP_MS && actions.stop(this.stopButton);
    this.sendButton = iconButton("send", "Send", singleClick(send));
    this.stopButton = iconButton("stop", "Stop", singleClick(stop));
    this.sendButton.className = this.stopButton.className = "filled round-button";
    const row = h("div.row", {}, this.attach, this.thinking, this.context, this.stopButton, this.sendButton);
    this.element = h("div.composer", {}, this.problem, h("div.field", {}, this.tray, this.box, row), this.picker);
    this.box.oninput = () => this.changed();
    this.box.onkeydown = (event) => {
      if (!isSubmitKey(event)) return;
      event.preventDefault();
      this.send();
    };
    this.box.onpaste = (event) => {
      if (event.clipboardData.types.includes("text/plain")) return; // a spreadsheet offers its cells as a picture too
      event.preventDefault();
      this.add(event.clipboardData.files);
    };
    this.picker.onchange = () => {
      this.add(this.picker.files);
      this.picker.value = ""; // so that the same file can be chosen again
    };
  }

  get isBlank() {
    return !this.box.value.trim() && !this.attached.length;
  }

  show({ about, settings, turns, isBusy }) {
    Object.assign(this, { about, isBusy });
    this.thinking.hidden = about?.settings.thinking === undefined;
    this.thinking.setAttribute("aria-checked", Boolean(settings.thinking ?? about?.settings.thinking));
    this.attach.title = about?.takes_images ? "Attach pictures or documents" : "Attach text, PDF, Word or HTML files";
    this.context.hidden = !about;
    if (about) {
      const used = turns.findLast((turn) => turn.reply.context_used)?.reply.context_used ?? 0;
      Object.assign(this.meter, { ariaValueMax: about.context, ariaValueNow: used });
      this.meter.style.setProperty("--share", `${(100 * used) / about.context}%`);
      this.meter.classList.toggle("full", used > 0.75 * about.context);
      setText(this.used, `${used.toLocaleString("en")} / ${about.context.toLocaleString("en")}`);
      this.context.title = "Tokens of the model's context that this chat takes";
    }
    this.showButtons();
  }

  showButtons() {
    this.stopButton.hidden = !this.isBusy;
    this.sendButton.hidden = this.isBusy && this.isBlank;
    this.sendButton.disabled = this.isBlank;
  }

  changed() {
    fitHeight(this.box);
    this.tray.hidden = !this.attached.length;
    this.showButtons();
  }

  complain(reason) {
    setText(this.problem, reason);
  }

  add(files) {
    this.complain("");
    for (const chosen of files) {
      const entry = { name: chosen.name.toWellFormed(), source: chosen };
      const remove = iconButton("close", `Remove ${entry.name}`, () => this.remove([entry]));
      entry.element = h("div.chip", {}, h("span", {}, entry.name), remove);
      this.attached.push(entry);
      this.tray.append(entry.element);
      entry.read = this.read(entry, chosen);
    }
    this.attachedChanged();
  }

  attachedChanged() {
    this.actions.keep?.(this.attached.map((entry) => entry.source));
    this.changed();
  }

  /** A file that is refused is removed. One that did not get through stays, and is read again at Send. */
  async read(entry, chosen) {
    entry.needsReading = false;
    entry.element.classList.add("pulse");
    try {
      const limit = this.about?.max_file_bytes ?? Infinity;
      if (chosen.size > limit) throw new Error(`${entry.name} is too large. The limit is ${limit >> 20} MB.`);
      entry.file = await this.actions.attach(entry.name, await base64Of(chosen));
      if (entry.file.thumbnail) entry.element.prepend(h("img", { src: entry.file.thumbnail, alt: "" }));
      const useSource = () => {
        this.remove([entry]);
        this.add([new File([chosen], `${entry.name}.txt`)]);
        this.box.focus();
      };
      entry.element.append(...chipNote(entry.name, entry.file, useSource));
    } catch (error) {
      const said = this.problem.textContent;
      if (!said.includes(error.message)) this.complain(`${said}\n${error.message}`.trim());
      if (error instanceof ConnectionError) entry.needsReading = true;
      else this.remove([entry]);
    }
    entry.element.classList.remove("pulse");
  }

  remove(entries) {
    for (const entry of entries) entry.element.remove();
    this.attached = this.attached.filter((entry) => !entries.includes(entry));
    this.attachedChanged();
  }

  async send() {
    if (this.isBlank || this.isSending) return;
    const [text, entries] = [this.box.value, [...this.attached]];
    this.isSending = true;
    this.complain("");
    for (const entry of entries) if (entry.needsReading) entry.read = this.read(entry, entry.source);
    await Promise.all(entries.map((entry) => entry.read));
    const files = entries.map((entry) => entry.file);
    if (files.every(Boolean) && (await this.ask({ text: text.toWellFormed(), files }))) {
      if (this.box.value.startsWith(text)) this.box.value = this.box.value.slice(text.length);
      this.remove(entries);
    }
    this.isSending = false;
    this.changed();
  }
}
