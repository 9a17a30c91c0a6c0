// One chat, for the page and for the notebook. It shows a state, and leaves every change to `actions`.

import { Composer } from "./composer.js";
import { h, iconButton, keepFocus, keepViews, setText, singleClick } from "./dom.js";
import { Settings } from "./settings.js";
import { TurnView } from "./turn.js";

const EXAMPLES = ["Why is the sky blue?", "Write a Python function that reverses a string.", "Write a haiku about tea."];
const NEAR_END = 40; // pixels

export class ChatView {
  views = [];
  unsentEdits = new Map(); // they outlast the views, which go when another chat or version is shown
  title = h("h1");
  greeting = h("h2");
  progress = h("progress", { "aria-label": "Loading" });
  step = h("p", { role: "status" });
  turns = h("div.turns");
  follows = true;

  /**
   * `actions` has `ask({index, text, files, branch})`, `attach(name, base64)`, `stop(button)`, `clear(button)`,
   * `choose(settings)` and perhaps `step(index, by)` and `keep(attachedFiles)`.
   * The first two throw an Error whose message is for the user.
   */
  constructor(actions) {
    this.actions = actions;
    this.composer = new Composer(actions, (message) => this.ask(message));
    this.settings = new Settings(actions.choose, () => this.showSettings(false));
    this.settingsButton = iconButton("settings", "Settings", () => this.showSettings(this.settings.element.hidden));
    this.clear = iconButton("clear", "Clear", () => actions.clear(this.clear));
    this.header = h("header", {}, this.title, this.clear, this.settingsButton);
    const example = (text) => h("button.outlined", { type: "button", onclick: singleClick(() => this.ask({ text, files: [] })) }, text);
    this.examples = h("div.examples", {}, ...EXAMPLES.map(example));
    this.welcome = h("div.welcome", {}, this.greeting, this.examples);
    this.loading = h("div.loading", {}, this.progress, this.step);
    this.pane = h("div.pane", { tabIndex: 0, role: "region", "aria-label": "Messages" }, this.welcome, this.turns, this.loading);
    this.toEnd = iconButton("down", "Scroll to the end", () => this.follow(true));
    this.toEnd.classList.add("to-end");
    const main = h("div.main", {}, this.header, this.pane, h("div.foot", {}, this.toEnd, this.composer.element));
    this.element = h("div.chat", { tabIndex: -1, onkeydown: (event) => this.onEscape(event) }, main, this.settings.element);
    const otherArrow = (lost) => lost.closest(".versions:not([hidden])")?.querySelector("button:enabled");
    keepFocus(this.element, (lost) => (lost.isConnected && otherArrow(lost)) || this.restingPlace);
    this.pane.onscroll = () => {
      const { scrollTop, scrollHeight, clientHeight } = this.pane;
      const isAtEnd = scrollHeight - scrollTop - clientHeight < NEAR_END;
      this.follows = isAtEnd || (this.follows && scrollTop >= this.lastTop);
      this.lastTop = scrollTop;
      this.toEnd.hidden = this.follows;
    };
    new ResizeObserver(() => this.follow(this.follows)).observe(this.pane);
    this.element.ondragover = (event) => event.dataTransfer.types.includes("Files") && event.preventDefault();
    this.element.ondrop = (event) => {
      if (!event.dataTransfer.files.length) return;
      event.preventDefault();
      this.composer.add(event.dataTransfer.files);
    };
  }

  /** Where the focus goes when it has nowhere else. On a touch screen, the box would bring up the keyboard. */
  get restingPlace() {
    return matchMedia("(pointer: coarse)").matches ? this.pane : this.composer.box;
  }

  showSettings(shows) {
    const hadFocus = this.settings.element.matches(":focus-within");
    this.settings.element.hidden = !shows;
    this.settingsButton.setAttribute("aria-expanded", shows);
    if (shows) this.settings.closeButton.focus({ preventScroll: true });
    else if (hadFocus) this.settingsButton.focus({ preventScroll: true });
  }

  /** Esc does one thing: it closes what is in front, which `closeCover` does if it is given, or else stops the reply. */
  onEscape(event, closeCover) {
    if (event.key !== "Escape" || event.isComposing || event.defaultPrevented) return;
    if (this.element.getRootNode().querySelector(":popover-open")) return; // the browser closes that
    if (closeCover) closeCover();
    else if (this.composer.isBusy && !this.settings.element.matches(":focus-within")) this.actions.stop(this.composer.stopButton);
    else if (!this.settings.element.hidden) this.showSettings(false);
    else return;
    event.preventDefault();
  }

  async ask(question) {
    this.composer.complain("");
    try {
      const began = await this.actions.ask(question);
      if (began && !question.branch) this.follow(true);
      return began;
    } catch (error) {
      this.composer.complain(error.message);
      return false;
    }
  }

  /** `state` has `turns`, `settings`, `isBusy`, and either `about` or `loading`. Another `key` is another chat. */
  show(state) {
    const { about, loading, turns, key } = state;
    if (key !== this.key) {
      keepViews(this.turns, this.views, 0);
      this.composer.complain("");
      Object.assign(this, { key, follows: true });
    }
    const model = about?.model ?? loading?.model ?? "";
    const name = model.split(/[\\/]/).findLast(Boolean) ?? "";
    Object.assign(this.title, { textContent: name, title: model });
    setText(this.greeting, about ? "What would you like to ask?" : loading?.error ? "The model could not be loaded" : name);
    this.welcome.hidden = turns.length > 0;
    this.examples.hidden = !about;
    this.loading.hidden = !loading;
    this.progress.hidden = Boolean(loading?.error);
    if (loading?.fraction) this.progress.value = loading.fraction;
    else this.progress.removeAttribute("value");
    setText(this.step, loading?.error ?? loading?.text);
    this.clear.disabled = !turns.length;
    const make = (index) => new TurnView((change) => this.ask({ index, ...change }), (by) => this.actions.step(index, by), this.unsentEdits);
    keepViews(this.turns, this.views, turns.length, make);
    let path = key ?? ""; // the chat, and the version that is shown at each turn so far that has an earlier one
    this.views.forEach((view, index) => {
      const turn = turns[index];
      if (turn.versions?.before.length) path += ` ${index}:${turn.versions.before.length}`;
      if (view.turn !== turn || view.model !== about?.model || index === turns.length - 1) view.show(turn, about?.model, `${path} ${index}`);
    });
    this.composer.show(state);
    this.settings.show(state);
    this.follow(this.follows && !this.turns.querySelector(":popover-open"));
  }

  follow(follows) {
    this.follows = follows;
    if (follows) this.pane.scrollTop = this.pane.scrollHeight;
    this.lastTop = this.pane.scrollTop;
    this.toEnd.hidden = this.pane.scrollHeight - this.pane.scrollTop - this.pane.clientHeight < NEAR_END;
  }
}
