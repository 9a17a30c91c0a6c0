// The chat page: the list of chats beside the one that is open.

import { ChatView } from "./chat.js";
import { ChatList, download } from "./chat_list.js";
import { Chats, newChat } from "./chats.js";
import { h, iconButton, keepFocus } from "./dom.js";
import { Draft, remember } from "./draft.js";
import { pause } from "./following.js";
import { Search } from "./search.js";
import { loginName, Server } from "./server.js";
import { FORMAT_VERSION, Store } from "./store.js";

const NARROW = 720; // pixels, as in page.css

class Page {
  chat = newChat();
  chosen = {};
  numChoices = 0;
  loading = { text: "" };
  toast = h("div.toast", { role: "status", hidden: true });

  constructor(server, user) {
    this.server = server;
    const onFailure = () => this.tell("This browser could not save your chats.");
    this.store = new Store(user, { onChat: (id) => this.chats.refresh(id), onSettings: () => this.readSettings(), onFailure });
    this.chats = new Chats(server, this.store, this);
    this.search = new Search((id) => this.chats.opened.get(id) ?? this.store.chat(id));
    this.view = new ChatView({
      ask: (question) => {
        remember({ sideloopChat: this.chat.id });
        return this.chats.ask(this.chat, question);
      },
      attach: async (name, data) => {
        await this.ready; // the server would wait for the model too, and hold a connection meanwhile
        const { file } = await server.call("attach", { name, data });
        return file.thumbnail ? { ...file, data } : file;
      },
      keep: (files) => this.draft.keep(files),
      stop: () => this.chats.stop(this.chat),
      clear: () => this.clear(),
      step: (index, by) => this.chats.step(this.chat, index, by),
      choose: (settings) => this.choose(settings),
    });
    this.draft = new Draft(user, this.view.composer, onFailure);
    this.list = new ChatList({
      open: (id) => this.open(id),
      rename: (id, title) => this.chats.rename(id, title),
      delete: (id) => this.delete(id),
      export: async (id, suffix) => download(await this.chats.load(id), suffix),
      import: (files) => this.import(files),
      search: () => this.find(),
      hide: () => this.showList(false),
    });
    this.listButton = iconButton("menu", "Show chats", () => {
      this.showList(true);
      this.list.hideButton.focus();
    });
    this.listButton.classList.add("show-list");
    this.view.header.prepend(this.listButton);
    const shade = h("div.shade", { onclick: () => this.showList(false) });
    this.element = h("div.root.page", { hidden: true, tabIndex: -1 }, this.list.element, shade, this.view.element, this.toast);
    this.element.onkeydown = (event) => this.onKey(event);
    keepFocus(this.list.element, (lost) => this.list.successorOf(lost) ?? this.view.restingPlace);
    keepFocus(this.toast, () => this.view.restingPlace);
    document.addEventListener("visibilitychange", () => this.chats.following.get(this.chat.id)?.wake());
  }

  get isNarrow() {
    return this.element.clientWidth <= NARROW;
  }

  /** What is stored comes first, so that nothing typed is later overwritten by it. */
  async restore() {
    await Promise.all([this.readSettings(), this.chats.restore(), this.draft.restore()]);
    const id = history.state?.sideloopChat;
    if (this.chats.entries.has(id)) await this.open(id);
  }

  async greet() {
    while (!this.about && !this.loading.error) {
      try {
        const { about, loading, is_alone } = await this.server.call("hello");
        Object.assign(this, { about, loading });
        if (this.element.hidden) this.appear(is_alone);
      } catch {
        this.loading.text = "Waiting for the server";
        await pause(1000);
      }
      this.show();
    }
  }

  appear(isAlone) {
    this.element.hidden = false;
    this.element.classList.toggle("alone", isAlone);
    this.showList(!this.isNarrow);
    this.view.composer.changed();
    if (!isAlone) return;
    document.querySelector("footer")?.toggleAttribute("inert", true); // Gradio's, which is now covered
    document.addEventListener("keydown", (event) => this.onKey(event));
    this.view.composer.box.focus();
  }

  onKey(event) {
    const coversChat = this.isNarrow && this.element.classList.contains("with-list");
    this.view.onEscape(event, coversChat && (() => this.showList(false)));
  }

  /** A choice lapses when the program that serves the page changes that default. */
  get settings() {
    const holding = Object.entries(this.chosen).filter(([name, { replaced }]) => replaced === this.about?.settings[name]);
    return Object.fromEntries(holding.map(([name, { value }]) => [name, value]));
  }

  async choose(settings) {
    const changes = {};
    for (const [name, value] of Object.entries(settings)) changes[name] = { value, replaced: this.about.settings[name] };
    Object.assign(this.chosen, changes);
    this.numChoices += 1;
    this.show();
    if (await this.store.changeSettings(changes)) await this.readSettings();
  }

  async readSettings() {
    const { numChoices } = this;
    const stored = await this.store.settings();
    if (!stored || numChoices !== this.numChoices) return; // a later choice reads them again
    this.chosen = stored;
    this.show();
  }

  isWatched(chat) {
    return chat === this.chat && !document.hidden;
  }

  onAbout(about) {
    this.about = about;
  }

  onChange(id) {
    this.search.forget(id);
    if (this.list.query && !this.chats.following.has(id)) this.find();
    this.show();
  }

  show() {
    const { chat, chats, about, loading, settings } = this;
    this.view.show({ key: chat.id, turns: chat.turns, about, loading, settings, isBusy: chats.isBusy(chat) });
    this.list.show(chats.entries.values(), chat.id, [...chats.following.keys()], this.found);
  }

  showList(shows) {
    const hadFocus = this.list.element.matches(":focus-within");
    this.element.classList.toggle("with-list", shows);
    if (hadFocus && !shows) this.listButton.focus();
  }

  tell(text, undo) {
    const button = undo && h("button", { type: "button", onclick: () => [(this.toast.hidden = true), undo()] }, "Undo");
    this.toast.replaceChildren(text, button ?? "");
    this.toast.hidden = false;
    clearTimeout(this.toastTimer);
    this.toastTimer = setTimeout(() => (this.toast.hidden = true), 10_000);
  }

  async open(id) {
    const chat = (id && (await this.chats.load(id))) || newChat();
    if (chat.version > FORMAT_VERSION) return this.tell("A newer sideloop saved this chat. Upgrade to open it.");
    this.chat = chat;
    remember({ sideloopChat: chat.id });
    this.chats.prepare(chat);
    if (this.isNarrow) this.showList(false);
    else this.view.composer.box.focus({ preventScroll: true });
    this.show();
  }

  async clear() {
    const { chat } = this;
    await this.chats.stop(chat);
    await this.open();
    this.tell("Cleared. The chat is still in your list.", () => this.open(chat.id));
  }

  async delete(id) {
    const chat = await this.chats.delete(id);
    if (id === this.chat.id) await this.open();
    if (chat) this.tell("Chat deleted.", () => this.chats.save(chat).then(() => this.open(id)));
  }

  async import(files) {
    const refusals = [];
    for (const file of files) {
      try {
        await this.open((await this.chats.import(file)).id);
      } catch (error) {
        refusals.push(error.message);
      }
    }
    if (refusals.length) this.tell(refusals.join("\n"));
  }

  async find() {
    const { query } = this.list;
    const found = query ? await this.search.find([...this.chats.entries.keys()], query) : undefined;
    if (query !== this.list.query) return;
    this.found = found;
    this.show();
  }
}

export async function start(host, send, styles) {
  const user = await loginName();
  const page = new Page(new Server(send), user);
  if (user) page.list.account.append(h("span", {}, user), h("a", { href: `${window.gradio_config.root}/logout?all_session=false` }, "Log out"));
  const holder = host.appendChild(h("div"));
  holder.attachShadow({ mode: "open" }).append(h("style", {}, styles), page.element);
  const followTheme = () => page.element.classList.toggle("dark", Boolean(host.closest(".dark")));
  new MutationObserver(followTheme).observe(document.body, { attributeFilter: ["class"] });
  followTheme();
  page.ready = page.restore().then(() => page.greet());
}
