// The page's chats and every change to them. The server keeps none, and is sent a whole history with each question.

import { Following, release } from "./following.js";
import { entryOf, FORMAT_VERSION, randomId } from "./store.js";
import { everyTurn, versionsFrom, withVersion } from "./versions.js";

const SAVE_MS = 1000;
const HTML_VERSION = 1; // raise it when the server renders replies differently, so that saved ones are rendered again
const MAX_IMPORT_BYTES = 256 << 20;
const CHANGED_ELSEWHERE = "Another tab has just changed this chat. Look it over, and try again.";

export function newChat() {
  return { version: FORMAT_VERSION, id: randomId(), title: "", updated: Date.now(), revision: 0, turns: [] };
}

function titleOf({ text, files }) {
  return [...(text.trim() || files[0].name).slice(0, 400).replace(/\s+/g, " ")].slice(0, 60).join("");
}

/** The server needs no HTML, and needs tokens only of a reply that branches. */
function slim({ text, files, reply }) {
  const rounds = reply.rounds.map(({ reasoning, text, calls }) => ({ reasoning, text, calls }));
  return { text, files, reply: { rounds } };
}

function isWorthKeeping([{ reply }, ...later]) {
  return later.length > 0 || reply.figures || reply.rounds.some((round) => round.text);
}

export class Chats {
  entries = new Map(); // for the list, by id
  opened = new Map(); // so that there is one object for each chat
  following = new Map();
  asking = new Map();

  /**
   * `page` has `ready`, a promise for the model, `settings`, `isWatched(chat)`, and `onAbout(about)`.
   * Its `onChange(id)` is called after each change to a chat.
   */
  constructor(server, store, page) {
    Object.assign(this, { server, store, page });
  }

  async restore() {
    for (const entry of await this.store.entries()) this.entries.set(entry.id, entry);
    for (const entry of this.entries.values()) if (entry.running) this.resume(await this.load(entry.id));
  }

  isBusy(chat) {
    return this.following.has(chat.id) || this.asking.has(chat.id);
  }

  async load(id) {
    const stored = this.opened.has(id) || (await this.store.chat(id));
    if (!this.opened.has(id) && stored) this.opened.set(id, { revision: 0, ...stored });
    return this.opened.get(id);
  }

  /** Makes a chat ready to be shown. If the server is away, it keeps the HTML that it was saved with. */
  prepare(chat) {
    this.resume(chat);
    this.following.get(chat.id)?.wake();
    this.render(chat).catch(() => {});
  }

  async render(chat) {
    const outdated = new Set(everyTurn(chat.turns).filter((turn) => turn.html_version !== HTML_VERSION && !turn.running));
    if (!outdated.size) return;
    const rounds = [...outdated].flatMap((turn) => turn.reply.rounds);
    const { html } = await this.server.call("render", { texts: rounds.flatMap((round) => [round.reasoning, round.text]) });
    rounds.forEach((round, index) => Object.assign(round, { reasoning_html: html[2 * index], html: html[2 * index + 1] }));
    for (const turn of outdated) turn.html_version = HTML_VERSION;
    chat.turns = chat.turns.map((turn) => (outdated.has(turn) ? { ...turn } : turn)); // a view draws only turns that are new to it
    this.page.onChange(chat.id);
  }

  /** Makes the `changes` as the revision after `revision`. If another tab got there first, takes in its changes and gives false. */
  async save(chat, changes = {}, revision = chat.revision) {
    const next = { ...chat, ...changes, revision: revision + 1 };
    if (revision !== chat.revision || (await this.store.save(next)) === false) {
      await this.refresh(chat.id);
      return false;
    }
    Object.assign(chat, next);
    this.entries.set(chat.id, entryOf(chat));
    this.opened.set(chat.id, chat);
    this.resume(chat);
    this.page.onChange(chat.id);
    return true;
  }

  /** Takes in what another tab did to a chat. */
  async refresh(id) {
    const chat = this.opened.get(id);
    const stored = await (chat ? this.store.chat(id) : this.store.entry(id));
    if (chat && stored && (stored.revision ?? 0) < chat.revision) return; // this tab changed it while that was read
    if (stored) this.entries.set(id, chat ? entryOf(stored) : stored);
    else this.entries.delete(id);
    const following = this.following.get(id);
    if (following && stored?.turns.at(-1)?.running === following.id) chat.title = stored.title;
    else if (chat) {
      Object.assign(chat, stored ?? { title: "", turns: [] });
      this.following.delete(id);
      following?.end();
      this.prepare(chat);
    }
    this.page.onChange(id);
  }

  /** Follows the chat's running reply, whichever tab began it. */
  resume(chat) {
    const turn = chat?.version === FORMAT_VERSION && chat.turns.at(-1);
    if (!turn?.running || this.following.has(chat.id)) return;
    let savedAt = Date.now();
    const following = new Following(this.server, turn, () => this.page.isWatched(chat), () => {
      this.page.onChange(chat.id);
      if (Date.now() - savedAt < SAVE_MS) return;
      savedAt = Date.now();
      this.store.saveReply(chat, following.id);
    });
    this.following.set(chat.id, following);
    following.concluded = following.ended.then(() => this.conclude(chat, following));
  }

  async conclude(chat, following) {
    if (this.following.get(chat.id) !== following) return; // another tab has saved its end
    const isEndedElsewhere = (await this.store.saveReply(chat, following.id)) === false;
    if (this.following.get(chat.id) === following) this.following.delete(chat.id);
    if (isEndedElsewhere && (await this.store.entry(chat.id))) await this.refresh(chat.id);
    release(this.server, following.id);
    this.page.onChange(chat.id);
  }

  /** Every change to a chat begins with this. */
  async stop(chat) {
    this.asking.delete(chat.id);
    this.resume(chat);
    const following = this.following.get(chat.id);
    await following?.stop();
    await following?.concluded;
    this.page.onChange(chat.id);
  }

  /** Answers a new message, or with an `index` that turn anew. Gives whether the reply began. */
  async ask(chat, question) {
    const { revision } = chat;
    const stopped = this.stop(chat);
    const isWanted = () => this.asking.get(chat.id) === stopped;
    this.asking.set(chat.id, stopped);
    this.page.onChange(chat.id);
    try {
      await Promise.all([stopped, this.page.ready]);
      while (isWanted()) {
        if (question.index !== undefined && chat.revision !== revision) throw new Error(CHANGED_ELSEWHERE);
        if (this.following.has(chat.id)) await this.following.get(chat.id).concluded; // another tab's message came first
        else if (await this.begin(chat, question, isWanted)) return true;
      }
      return false;
    } finally {
      if (isWanted()) this.asking.delete(chat.id);
      this.page.onChange(chat.id);
    }
  }

  /** Gives false, and changes nothing, if the question is withdrawn or another tab changes the chat meanwhile. */
  async begin(chat, { index = chat.turns.length, branch, ...message }, isWanted) {
    const { turns, revision } = chat;
    const { text, files, reply } = { ...turns[index], ...message };
    const history = [...turns.slice(0, index).map(slim), { text, files, ...(branch && { reply }) }];
    const { id, about } = await this.server.call("ask", { turns: history, settings: this.page.settings, branch });
    this.page.onAbout(about);
    const turn = { text, files, running: id, html_version: HTML_VERSION, reply: { rounds: [], done: false, status: "Reading" } };
    const others = index < turns.length ? versionsFrom(turns, index)[0].filter(isWorthKeeping) : [];
    const changes = {
      turns: withVersion(turns, index, [...others, [turn]], others.length),
      title: chat.title || titleOf(turn),
      updated: Date.now(),
    };
    if (isWanted() && (await this.save(chat, changes, revision))) return true;
    release(this.server, id);
    return false;
  }

  async step(chat, index, by) {
    const { revision } = chat;
    await this.stop(chat);
    if (chat.revision !== revision) return;
    const [versions, place] = versionsFrom(chat.turns, index);
    if (versions[place + by]) await this.save(chat, { turns: withVersion(chat.turns, index, versions, place + by) });
  }

  async rename(id, title) {
    for (const named of [this.entries.get(id), this.opened.get(id)]) if (named) named.title = title;
    this.page.onChange(id);
    await this.store.rename(id, title);
  }

  /** Gives the chat, so that `save` can bring it back. */
  async delete(id) {
    const chat = await this.load(id);
    if (chat) await this.stop(chat);
    this.entries.delete(id);
    this.opened.delete(id);
    await this.store.delete(id);
    this.page.onChange(id);
    return chat;
  }

  /** As a chat of its own, so that it replaces none. Throws an Error whose message is for the user. */
  async import(file) {
    if (file.size > MAX_IMPORT_BYTES) throw new Error(`${file.name} is too large. The limit is ${MAX_IMPORT_BYTES >> 20} MB.`);
    const { chat: { title, turns } } = await this.server.call("import", { name: file.name.toWellFormed(), text: await file.text() });
    const chat = { ...newChat(), title: [...(title.trim() || file.name)].slice(0, 200).join(""), turns };
    await this.render(chat);
    await this.save(chat);
    return chat;
  }
}
