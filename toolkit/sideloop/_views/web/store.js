// Chats and settings in the user's browser: a database for each login, and a record for each chat.

export const FORMAT_VERSION = 1;

function settled(request) {
  return new Promise((resolve, reject) => {
    request.onsuccess = request.oncomplete = () => resolve(request.result);
    request.onerror = request.onabort = () => reject(request.error);
  });
}

function put(table, chat) {
  const { id, title, updated, turns } = chat;
  table("titles").put({ id, title, updated, running: turns.at(-1)?.running }, id);
  table("chats").put(chat, id);
}

export class Store {
  /** `onChange(id)` tells of a chat that another tab changed, and `onFailure()` that the browser keeps nothing. */
  constructor(user, onChange, onFailure) {
    const name = `sideloop:${JSON.stringify(user)}`;
    this.onFailure = onFailure;
    this.otherTabs = Object.assign(new BroadcastChannel(name), { onmessage: ({ data }) => onChange(data) });
    this.database = (async () => {
      const opening = indexedDB.open(name, 1);
      // Titles are apart from the chats, so that the list reads no pictures.
      opening.onupgradeneeded = () => ["titles", "chats", "settings"].map((table) => opening.result.createObjectStore(table));
      return settled(opening);
    })();
  }

  async read(table, query) {
    try {
      return await settled(query((await this.database).transaction(table).objectStore(table)));
    } catch {
      this.onFailure();
    }
  }

  async write(id, change) {
    try {
      const transaction = (await this.database).transaction(["titles", "chats", "settings"], "readwrite");
      await change((table) => transaction.objectStore(table));
      transaction.commit();
      await settled(transaction);
      if (id) this.otherTabs.postMessage(id);
    } catch {
      this.onFailure();
    }
  }

  async titles() {
    return (await this.read("titles", (table) => table.getAll())) ?? [];
  }

  chat(id) {
    return this.read("chats", (table) => table.get(id));
  }

  save(chat) {
    return this.write(chat.id, (table) => put(table, chat));
  }

  /** Only while that reply is the stored chat's running one. Another tab may have ended it, and gone on or deleted the chat. */
  saveReply(chat, replyId) {
    return this.write(chat.id, async (table) => {
      const stored = await settled(table("titles").get(chat.id));
      if (stored?.running === replyId) put(table, { ...chat, title: stored.title });
    });
  }

  delete(id) {
    return this.write(id, (table) => [table("titles").delete(id), table("chats").delete(id)]);
  }

  /** By name, the value that the user chose and the default that it replaced. */
  async settings() {
    return (await this.read("settings", (table) => table.get(FORMAT_VERSION))) ?? {};
  }

  saveSettings(settings) {
    return this.write(null, (table) => table("settings").put(settings, FORMAT_VERSION));
  }
}
