// Chats and settings in the user's browser: a database for each login, and a record for each chat.
// Several tabs write to it, so every change reads what it builds on within its own transaction.

export const FORMAT_VERSION = 1;

export function randomId() {
  return crypto.getRandomValues(new Uint32Array(3)).join("-");
}

export function settled(request) {
  return new Promise((resolve, reject) => {
    request.onsuccess = request.oncomplete = () => resolve(request.result);
    request.onerror = request.onabort = () => reject(request.error);
  });
}

export class Database {
  /** `onFailure()` tells that the browser could not read or keep something. */
  constructor(name, tables, onFailure) {
    Object.assign(this, { tables, onFailure });
    this.opened = (async () => {
      const opening = indexedDB.open(name, 1);
      opening.onupgradeneeded = () => tables.map((table) => opening.result.createObjectStore(table));
      return settled(opening);
    })();
  }

  /** Gives the result of `query(table)`, or undefined after a failure. */
  async read(table, query) {
    try {
      return await settled(query((await this.opened).transaction(table).objectStore(table)));
    } catch {
      this.onFailure();
    }
  }

  /** Runs `change(tableNamed)` as one transaction. Gives its result, or undefined after a failure. */
  async write(change) {
    try {
      const transaction = (await this.opened).transaction(this.tables, "readwrite");
      const result = await change((table) => transaction.objectStore(table));
      transaction.commit();
      await settled(transaction);
      return result;
    } catch {
      this.onFailure();
    }
  }
}

/** What the list of chats needs. It is stored apart, so that the list reads no pictures. */
export function entryOf({ id, title, updated, revision, turns }) {
  return { id, title, updated, revision, running: turns.at(-1)?.running };
}

function put(table, chat) {
  table("titles").put(entryOf(chat), chat.id);
  table("chats").put(chat, chat.id);
}

export class Store {
  /** `onChat(id)` and `onSettings()` tell of another tab's changes, and `onFailure()` that the browser keeps nothing. */
  constructor(user, { onChat, onSettings, onFailure }) {
    const name = `sideloop:${JSON.stringify(user)}`;
    this.database = new Database(name, ["titles", "chats", "settings"], onFailure);
    this.otherTabs = new BroadcastChannel(name);
    this.otherTabs.onmessage = ({ data: id }) => (id ? onChat(id) : onSettings());
  }

  /** `change` gives whether it changed anything. `id` is the chat's, or "" for the settings. */
  async writeAndTell(id, change) {
    const isChanged = await this.database.write(change);
    if (isChanged) this.otherTabs.postMessage(id);
    return isChanged;
  }

  async entries() {
    return (await this.database.read("titles", (table) => table.getAll())) ?? [];
  }

  entry(id) {
    return this.database.read("titles", (table) => table.get(id));
  }

  chat(id) {
    return this.database.read("chats", (table) => table.get(id));
  }

  /** Gives false, and saves nothing, if another tab has saved this revision of the chat or a later one. */
  save(chat) {
    return this.writeAndTell(chat.id, async (table) => {
      const stored = await settled(table("titles").get(chat.id));
      if (stored?.revision >= chat.revision) return false;
      put(table, { ...chat, title: stored?.title ?? chat.title });
      return true;
    });
  }

  /** Gives false unless that reply is the stored chat's running one. Another tab may have ended it, and gone on. */
  saveReply(chat, replyId) {
    const change = async (table) => {
      const stored = await settled(table("titles").get(chat.id));
      if (stored?.running !== replyId) return false;
      put(table, { ...chat, title: stored.title });
      return true;
    };
    return chat.turns.at(-1).running ? this.database.write(change) : this.writeAndTell(chat.id, change);
  }

  rename(id, title) {
    return this.writeAndTell(id, async (table) => {
      const stored = await settled(table("chats").get(id));
      if (stored) put(table, { ...stored, title });
      return Boolean(stored);
    });
  }

  delete(id) {
    return this.writeAndTell(id, (table) => {
      table("titles").delete(id);
      table("chats").delete(id);
      return true;
    });
  }

  /** By name, the value that the user chose and the default that it replaced. */
  settings() {
    return this.database.read("settings", (table) => table.get(FORMAT_VERSION));
  }

  /** The settings that are not named stay as they are. */
  changeSettings(changes) {
    return this.writeAndTell("", async (table) => {
      const stored = await settled(table("settings").get(FORMAT_VERSION));
      table("settings").put({ ...stored, ...changes }, FORMAT_VERSION);
      return true;
    });
  }
}
