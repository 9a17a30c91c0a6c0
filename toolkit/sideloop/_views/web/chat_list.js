// The list of saved chats, with its search box, and their export.

import { h, icon, iconButton } from "./dom.js";

const UNFINISHED = "This reply was unfinished when the chat was exported.";

function fenced(text) {
  const fence = "`".repeat((text.match(/`+/g) ?? []).reduce((most, run) => Math.max(most, run.length + 1), 3));
  return `${fence}\n${text}\n${fence}`;
}

function asMarkdown(chat) {
  const fileText = (file) => (file.text === undefined ? `(${file.name})` : `${file.name}:\n${fenced(file.text)}`);
  const callText = (call) => fenced(`${call.name}(${call.arguments})\n${call.result ?? ""}`);
  const parts = chat.turns.flatMap(({ text, files, reply, running }) => [
    "## You",
    ...files.map(fileText),
    text,
    `## ${reply.model ?? "Reply"}`,
    ...reply.rounds.flatMap((round) => [round.reasoning && round.reasoning.replace(/^/gm, "> "), round.text, ...round.calls.map(callText)]),
    running && `*${UNFINISHED}*`,
  ]);
  return `${[`# ${chat.title}`, ...parts].filter(Boolean).join("\n\n")}\n`;
}

function asJson(chat) {
  const derived = ["html", "reasoning_html", "html_version", "revision", "thumbnail", "running", "status", "done"];
  const noted = (reply) => ({ ...reply, note: `${reply.note ?? ""} ${UNFINISHED}`.trim() });
  const turns = chat.turns.map((turn) => (turn.running ? { ...turn, reply: noted(turn.reply) } : turn));
  return JSON.stringify({ ...chat, turns }, (key, value) => (derived.includes(key) ? undefined : value), 1);
}

export function download(chat, suffix) {
  const [text, type] = suffix === "md" ? [asMarkdown(chat), "text/markdown"] : [asJson(chat), "application/json"];
  const href = URL.createObjectURL(new Blob([text], { type }));
  h("a", { href, download: `${chat.title}.${suffix}` }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

function period(updated) {
  const days = (new Date().setHours(0, 0, 0, 0) - updated) / 86_400_000;
  return days <= 0 ? "Today" : days <= 1 ? "Yesterday" : days <= 7 ? "Past week" : "Earlier";
}

export class ChatList {
  rows = h("div.rows");
  menu = h("div.menu", { popover: "auto" });
  account = h("div.account");

  /** `actions` has `open(id)`, `rename(id, title)`, `delete(id)`, `export(id, suffix)`, `import(files)`, `search()` and `hide()`. */
  constructor(actions) {
    this.actions = actions;
    const start = h("button.start", { type: "button", onclick: () => actions.open() }, icon("new"), "New chat");
    const picker = h("input", { type: "file", accept: ".json,application/json", multiple: true, hidden: true });
    picker.onchange = () => {
      actions.import([...picker.files]);
      picker.value = ""; // so that the same file can be chosen again
    };
    this.searchBox = h("input", { type: "search", dir: "auto", placeholder: "Search chats", "aria-label": "Search chats", oninput: actions.search });
    this.searchBox.onkeydown = (event) => {
      if (event.key !== "Escape" || event.isComposing || !this.searchBox.value) return;
      event.preventDefault();
      this.searchBox.value = "";
      actions.search();
    };
    this.hideButton = iconButton("menu", "Hide chats", actions.hide);
    const head = h("header", {}, h("h2", {}, "sideloop"), iconButton("import", "Import a chat", () => picker.click()), this.hideButton);
    const search = h("label.search", {}, icon("search"), this.searchBox);
    this.element = h("nav.list", { "aria-label": "Chats" }, head, start, search, this.rows, this.account, this.menu, picker);
  }

  get query() {
    return this.searchBox.value.trim();
  }

  /** During a search, `found` has an excerpt for each chat that is to be listed, by id. */
  show(entries, currentId, runningIds, found) {
    const sorted = [...entries].filter(({ id }) => !found || found.has(id)).sort((a, b) => b.updated - a.updated);
    const listed = sorted.map(({ id, title, updated }) => [id, title, period(updated), found?.get(id)]);
    const shown = JSON.stringify([listed, currentId, runningIds, Boolean(found)]);
    if (shown === this.shown || this.isRenaming) return;
    this.shown = shown;
    const rows = listed.flatMap(([id, title, when, excerpt], index) => {
      const name = h("button.name", { type: "button", dir: "auto", title, onclick: () => this.actions.open(id) }, title);
      if (excerpt && excerpt !== title) name.append(h("small", { dir: "auto" }, excerpt));
      name.setAttribute("aria-current", id === currentId);
      name.classList.toggle("pulse", runningIds.includes(id));
      const more = iconButton("more", `Options for ${title}`, () => this.offer(id, title, more));
      const isFirst = !index || period(sorted[index - 1].updated) !== when;
      return [isFirst && h("h3", {}, when), h("div.entry", { "data-id": id }, name, more)].filter(Boolean);
    });
    const nothing = h("p.faint", {}, found ? "No chat has those words." : "Your chats are kept here, in this browser.");
    this.rows.replaceChildren(...(rows.length ? rows : [nothing]));
  }

  rowOf(id) {
    return [...this.rows.querySelectorAll(".entry")].find((row) => row.dataset.id === id);
  }

  /** The element that stands where one stood before the rows were drawn again. */
  successorOf(lost) {
    const row = this.rowOf(lost.closest(".entry")?.dataset.id);
    return lost.matches(".plain") ? row?.lastChild : row?.firstChild;
  }

  offer(id, title, button) {
    const item = (name, label, act) => h("button", { type: "button", onclick: () => [this.menu.hidePopover(), act()] }, icon(name), label);
    this.menu.replaceChildren(
      item("edit", "Rename", () => this.rename(id, title)),
      item("export", "Export as Markdown", () => this.actions.export(id, "md")),
      item("export", "Export as JSON", () => this.actions.export(id, "json")),
      item("delete", "Delete", () => this.actions.delete(id)),
    );
    this.menu.onbeforetoggle = () => {
      if (this.menu.matches(":focus-within")) this.rowOf(id)?.lastChild.focus();
    };
    this.menu.showPopover();
    const { right, bottom } = button.getBoundingClientRect();
    this.menu.style.left = `${Math.max(8, right - this.menu.offsetWidth)}px`;
    this.menu.style.top = `${Math.min(bottom, innerHeight - this.menu.offsetHeight - 8)}px`;
    this.menu.firstChild.focus();
  }

  rename(id, title) {
    const box = h("input", { value: title, dir: "auto", maxLength: 200, "aria-label": "Chat title" });
    const finish = () => {
      if (!this.isRenaming) return;
      this.isRenaming = this.shown = false;
      this.actions.rename(id, box.value.trim() || title);
    };
    box.onkeydown = (event) => {
      if (event.isComposing || !["Enter", "Escape"].includes(event.key)) return;
      event.preventDefault();
      if (event.key === "Escape") box.value = title;
      finish();
    };
    box.onblur = finish;
    this.rowOf(id)?.replaceChildren(box);
    this.isRenaming = box.isConnected;
    box.focus();
    box.select();
  }
}
