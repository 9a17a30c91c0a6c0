// Keeps a tab's unsent message through a reload. Its text and its files' keys are in the tab's history entry.

import { Database, randomId } from "./store.js";

const KEPT_MS = 7 * 86_400_000; // the files of tabs that were closed are deleted after this long

/** For this tab, through a reload. */
export function remember(entries) {
  history.replaceState({ ...history.state, ...entries }, "");
}

export class Draft {
  keys = new Map(); // by File. A key is [when it was attached, a random id]

  constructor(user, composer, onFailure) {
    Object.assign(this, { user, composer });
    this.database = new Database(`sideloop-drafts:${JSON.stringify(user)}`, ["files"], onFailure);
  }

  async restore() {
    const found = history.state?.sideloopDraft;
    const { text = "", files: keys = [] } = found?.user === this.user ? found : {}; // the Back button leads here after another login too
    this.composer.box.value = text;
    for (const key of keys) {
      const stored = await this.database.read("files", (table) => table.get(key));
      if (stored) this.keys.set(new File([stored.content], stored.name), key);
    }
    const numLost = keys.length - this.keys.size;
    this.composer.add([...this.keys.keys()]);
    if (numLost) this.composer.complain(`This browser did not keep ${numLost} of your attachments. Attach what is missing again.`);
    this.database.write((table) => table("files").delete(IDBKeyRange.upperBound([Date.now() - KEPT_MS])));
    addEventListener("beforeunload", () => this.remember());
    document.addEventListener("visibilitychange", () => this.remember()); // a phone drops a hidden page without notice
  }

  remember() {
    remember({ sideloopDraft: { user: this.user, text: this.composer.box.value, files: [...this.keys.values()] } });
  }

  /** `files` are all that are attached now. */
  keep(files) {
    for (const [file, key] of this.keys) {
      if (files.includes(file)) continue;
      this.keys.delete(file);
      this.database.write((table) => table("files").delete(key));
    }
    for (const file of files) if (!this.keys.has(file)) this.store(file);
    this.remember();
  }

  /** Its bytes, since a File only points to the disk. */
  async store(file) {
    const key = [Date.now(), randomId()];
    this.keys.set(file, key);
    const content = await file.arrayBuffer().catch(() => null); // the composer tells of a file that cannot be read
    if (content && this.keys.has(file)) this.database.write((table) => table("files").put({ name: file.name, content }, key));
  }
}
