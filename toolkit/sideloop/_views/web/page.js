// The chat page. It owns the chats, and sends the server a whole history with each question. See service.py.

import { ChatView } from "./chat.js";
import { ChatList, download } from "./chat_list.js";
import { h, iconButton } from "./dom.js";
import { Following, pause } from "./following.js";
import { FORMAT_VERSION, Store } from "./store.js";

const SAVE_MS = 1000;
const NARROW = 720; // pixels, as in page.css
const UNREACHABLE = "The server cannot be reached. If it has been started again, reload this page: your message is kept.";

function newChat() {
  const id = crypto.getRandomValues(new Uint32Array(3)).join("-");
  return { version: FORMAT_VERSION, id, title: "", updated: Date.now(), turns: [] };
}

/** For this tab, through a reload. */
function remember(entries) {
  history.replaceState({ ...history.state, ...entries }, "");
}

function titleOf({ text, files }) {
  return [...(text.trim() || files[0].name).slice(0, 400).replace(/\s+/g, " ")].slice(0, 60).join("");
}

/** The server needs no HTML, and needs tokens only of a reply that branches. */
function slim({ text, files, reply }) {
  const rounds = reply.rounds.map(({ reasoning, text, calls }) => ({ reasoning, text, calls }));
  return { text, files, reply: { rounds } };
}

/** Every version of the chat from a turn on, in order, and which of them is shown. */
function versionsFrom(turns, index) {
  const { versions: { before, after } = { before: [], after: [] }, ...first } = turns[index];
  return [[...before, [first, ...turns.slice(index + 1)], ...after], before.length];
}

function showVersion(turns, index, versions, place) {
  const [first, ...rest] = versions[place];
  first.versions = { before: versions.slice(0, place), after: versions.slice(place + 1) };
  turns.splice(index, Infinity, first, ...rest);
}

class Page {
  chat = newChat();
  titles = new Map();
  opened = new Map(); // by id, so that there is one object for each chat
  following = new Map();
  asking = new Map();
  chosen = {};
  loading = { text: "" };
  toast = h("div.toast", { role: "status", hidden: true });

  constructor(server, user) {
    Object.assign(this, { server, user });
    this.store = new Store(user, (id) => this.changedElsewhere(id), () => this.tell("This browser could not save your chats."));
    this.view = new ChatView({
      ask: (question) => this.ask(this.chat, question),
      attach: async (name, data) => {
        const { file } = await this.call("attach", { name, data });
        return file.thumbnail ? { ...file, data } : file;
      },
      stop: () => this.stop(this.chat),
      clear: () => this.remove(this.chat.id, "Chat cleared."),
      step: (index, by) => this.step(this.chat, index, by),
      choose: (settings) => this.choose(settings),
    });
    this.list = new ChatList({
      open: (id) => this.open(id),
      rename: async (id, title) => this.save(Object.assign(await this.load(id), { title })),
      delete: (id) => this.remove(id, "Chat deleted."),
      export: async (id, suffix) => download(await this.load(id), suffix),
      hide: () => this.showList(false),
    });
    const showList = iconButton("menu", "Show chats", () => this.showList(true));
    showList.classList.add("show-list");
    this.view.header.prepend(showList);
    const shade = h("div.shade", { onclick: () => this.showList(false) });
    this.element = h("div.root.page", { hidden: true }, this.list.element, shade, this.view.element, this.toast);
  }

  async call(method, argument = null) {
    const answer = await this.server({ method, argument }).catch(() => null);
    if (!answer || answer.error) throw new Error(answer?.error || UNREACHABLE);
    return answer;
  }

  /** What is stored comes first, so that nothing typed is later overwritten by it. */
  async restore() {
    this.chosen = await this.store.settings();
    for (const entry of await this.store.titles()) this.titles.set(entry.id, entry);
    const { sideloopChat: id, sideloopDraft: draft } = history.state ?? {};
    const { composer } = this.view;
    if (draft?.user === this.user) composer.box.value = draft.text; // the Back button leads here after another login too
    addEventListener("beforeunload", () => remember({ sideloopDraft: { user: this.user, text: composer.box.value } }));
    for (const entry of this.titles.values()) if (entry.running) this.resume(await this.load(entry.id));
    if (this.titles.has(id)) await this.open(id);
    this.ready = this.greet();
  }

  async greet() {
    while (!this.about && !this.loading.error) {
      try {
        const { about, loading, is_alone } = await this.call("hello");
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
    this.showList(this.element.clientWidth > NARROW);
    this.view.composer.changed();
    if (!isAlone) return;
    document.querySelector("footer")?.toggleAttribute("inert", true); // Gradio's, which is now covered
    this.view.composer.box.focus();
  }

  /** A choice lapses when the program that serves the page changes that default. */
  get settings() {
    const holding = Object.entries(this.chosen).filter(([name, { replaced }]) => replaced === this.about?.settings[name]);
    return Object.fromEntries(holding.map(([name, { value }]) => [name, value]));
  }

  choose(settings) {
    for (const [name, value] of Object.entries(settings)) this.chosen[name] = { value, replaced: this.about.settings[name] };
    this.store.saveSettings(this.chosen);
    this.show();
  }

  show() {
    const { chat, about, loading, settings } = this;
    const isBusy = this.following.has(chat.id) || this.asking.has(chat.id);
    this.view.show({ key: chat.id, turns: chat.turns, about, loading, settings, isBusy });
    this.list.show(this.titles.values(), chat.id, [...this.following.keys()]);
  }

  showList(shows) {
    this.element.classList.toggle("with-list", shows);
  }

  tell(text, undo) {
    const button = undo && h("button", { type: "button", onclick: () => [(this.toast.hidden = true), undo()] }, "Undo");
    this.toast.replaceChildren(text, button ?? "");
    this.toast.hidden = false;
    clearTimeout(this.toastTimer);
    this.toastTimer = setTimeout(() => (this.toast.hidden = true), 10_000);
  }

  async load(id) {
    const stored = this.opened.has(id) || (await this.store.chat(id));
    if (!this.opened.has(id) && stored) this.opened.set(id, stored);
    return this.opened.get(id);
  }

  async open(id) {
    const chat = (id && (await this.load(id))) || newChat();
    if (chat.version > FORMAT_VERSION) return this.tell("A newer sideloop saved this chat. Upgrade to open it.");
    this.chat = chat;
    remember({ sideloopChat: chat.id });
    this.resume(chat);
    if (this.element.clientWidth <= NARROW) this.showList(false);
    else this.view.composer.box.focus({ preventScroll: true });
    this.show();
  }

  save(chat) {
    const { id, title, updated } = chat;
    this.titles.set(id, { id, title, updated });
    this.opened.set(id, chat);
    this.show();
    return this.store.save(chat);
  }

  /** The tab that saved last wins, so every tab takes in the others' changes before it can make its own. */
  async changedElsewhere(id) {
    const stored = await this.store.chat(id);
    const [chat, following] = [this.opened.get(id), this.following.get(id)];
    if (stored?.updated < chat?.updated) return; // this tab asked a question while that was read
    if (stored) this.titles.set(id, { id, title: stored.title, updated: stored.updated });
    else this.titles.delete(id);
    if (following && stored?.turns.at(-1)?.running === following.id) chat.title = stored.title;
    else if (chat) {
      Object.assign(chat, stored ?? { turns: [] });
      following?.end();
      await following?.ended;
      this.resume(chat);
    }
    this.show();
  }

  /** A reply that another tab began, or this one before a reload. */
  resume(chat) {
    if (chat?.version === FORMAT_VERSION && chat.turns.at(-1)?.running && !this.following.has(chat.id)) this.follow(chat);
  }

  follow(chat) {
    const turn = chat.turns.at(-1);
    const save = () => chat.turns.includes(turn) && this.store.saveReply(chat, following.id);
    let savedAt = Date.now();
    const following = new Following((...request) => this.call(...request), turn, () => {
      if (chat === this.chat) this.show();
      if (Date.now() - savedAt > SAVE_MS) [savedAt] = [Date.now(), save()];
    });
    this.following.set(chat.id, following);
    following.ended.then(() => {
      this.following.delete(chat.id);
      save();
      this.show();
    });
  }

  /** Every change to a chat begins with this. */
  async stop(chat) {
    this.asking.delete(chat.id);
    this.resume(chat);
    await this.following.get(chat.id)?.stop();
    this.show();
  }

  async ask(chat, { index, branch, ...message }) {
    const stopped = this.stop(chat);
    const isWanted = () => this.asking.get(chat.id) === stopped;
    this.asking.set(chat.id, stopped);
    this.show();
    try {
      await Promise.all([stopped, this.ready]);
      if (!isWanted()) return false;
      index ??= chat.turns.length;
      const { text, files, reply } = { ...chat.turns[index], ...message };
      const turns = [...chat.turns.slice(0, index).map(slim), { text, files, ...(branch && { reply }) }];
      const { id, about } = await this.call("ask", { turns, settings: this.settings, branch });
      if (!isWanted()) return this.call("stop", { id, forget: true }).then(() => false);
      const turn = { text, files, running: id, reply: { rounds: [], done: false, status: "Reading" } };
      const [versions] = index < chat.turns.length ? versionsFrom(chat.turns, index) : [[]];
      const answered = versions.filter((turns) => turns.length > 1 || turns[0].reply.figures);
      showVersion(chat.turns, index, [...answered, [turn]], answered.length);
      Object.assign(chat, { title: chat.title || titleOf(turn), updated: Date.now() });
      this.about = about;
      if (chat === this.chat) remember({ sideloopChat: chat.id });
      this.follow(chat);
      this.save(chat);
      return true;
    } finally {
      if (isWanted()) this.asking.delete(chat.id);
      this.show();
    }
  }

  async step(chat, index, by) {
    await this.stop(chat);
    const [versions, place] = versionsFrom(chat.turns, index);
    if (versions[place + by]) showVersion(chat.turns, index, versions, place + by);
    this.save(chat);
  }

  async remove(id, said) {
    const chat = await this.load(id);
    if (chat) await this.stop(chat);
    this.titles.delete(id);
    this.opened.delete(id);
    await this.store.delete(id);
    if (id === this.chat.id) await this.open();
    this.show();
    if (chat) this.tell(said, () => [this.save(chat), this.open(id)]);
  }
}

async function loginName() {
  const { root, api_prefix: prefix, username } = window.gradio_config;
  return username ?? (await fetch(`${root}${prefix}/user`, { credentials: "include" })).json();
}

export async function start(host, server, styles) {
  const user = await loginName();
  const page = new Page(server, user);
  if (user) page.list.account.append(h("span", {}, user), h("a", { href: `${window.gradio_config.root}/logout?all_session=false` }, "Log out"));
  const holder = host.appendChild(h("div"));
  holder.attachShadow({ mode: "open" }).append(h("style", {}, styles), page.element);
  const followTheme = () => page.element.classList.toggle("dark", Boolean(host.closest(".dark")));
  new MutationObserver(followTheme).observe(document.body, { attributeFilter: ["class"] });
  followTheme();
  await page.restore();
}
