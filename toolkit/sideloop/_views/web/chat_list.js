// The list of saved chats, and their export.

import { h, icon, iconButton } from "./dom.js";

function fenced(text) {
  const fence = "`".repeat((text.match(/`+/g) ?? []).reduce((most, run) => Math.max(most, run.length + 1), 3));
  return `${fence}\n${text}\n${fence}`;
}

function asMarkdown(chat) {
  const fileText = (file) => (file.text === undefined ? `(${file.name})` : `${file.name}:\n${fenced(file.text)}`);
  const callText = (call) => fenced(`${call.name}(${call.arguments})\n${call.result ?? ""}`);
  const parts = chat.turns.flatMap(({ text, files, reply }) => [
    "## You",
    ...files.map(fileText),
    text,
    `## ${reply.model ?? "Reply"}`,
    ...reply.rounds.flatMap((round) => [round.reasoning && round.reasoning.replace(/^/gm, "> "), round.text, ...round.calls.map(callText)]),
  ]);
  return `${[`# ${chat.title}`, ...parts].filter(Boolean).join("\n\n")}\n`;
}

function asJson(chat) {
  const derived = ["html", "reasoning_html", "thumbnail", "running", "status", "done"];
  return JSON.stringify(chat, (key, value) => (derived.includes(key) ? undefined : value), 1);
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

  /** `actions` has `open(id)`, `rename(id, title)`, `delete(id)`, `export(id, suffix)` and `hide()`. */
  constructor(actions) {
    this.actions = actions;
    const start = h("button.start", { type: "button", onclick: () => actions.open() }, icon("new"), "New chat");
    const head = h("header", {}, h("h2", {}, "sideloop"), iconButton("menu", "Hide chats", actions.hide));
    this.element = h("nav.list", { "aria-label": "Chats" }, head, start, this.rows, this.account, this.menu);
  }

  show(titles, currentId, runningIds) {
    const sorted = [...titles].sort((a, b) => b.updated - a.updated);
    const shown = JSON.stringify([sorted.map(({ id, title, updated }) => [id, title, period(updated)]), currentId, runningIds]);
    if (shown === this.shown || this.isRenaming) return;
    this.shown = shown;
    const rows = sorted.flatMap(({ id, title, updated }, index) => {
      const name = h("button.name", { type: "button", dir: "auto", title, onclick: () => this.actions.open(id) }, title);
      name.setAttribute("aria-current", id === currentId);
      name.classList.toggle("pulse", runningIds.includes(id));
      const more = iconButton("more", `Options for ${title}`, () => this.offer(id, title, more));
      const isFirst = !index || period(sorted[index - 1].updated) !== period(updated);
      return [isFirst && h("h3", {}, period(updated)), h("div.entry", { "data-id": id }, name, more)].filter(Boolean);
    });
    this.rows.replaceChildren(...(rows.length ? rows : [h("p.faint", {}, "Your chats are kept here, in this browser.")]));
  }

  offer(id, title, button) {
    const item = (name, label, act) => h("button", { type: "button", onclick: () => [this.menu.hidePopover(), act()] }, icon(name), label);
    this.menu.replaceChildren(
      item("edit", "Rename", () => this.rename(id, title)),
      item("export", "Export as Markdown", () => this.actions.export(id, "md")),
      item("export", "Export as JSON", () => this.actions.export(id, "json")),
      item("delete", "Delete", () => this.actions.delete(id)),
    );
    this.menu.showPopover();
    const { right, bottom } = button.getBoundingClientRect();
    this.menu.style.left = `${Math.max(8, right - this.menu.offsetWidth)}px`;
    this.menu.style.top = `${Math.min(bottom, innerHeight - this.menu.offsetHeight - 8)}px`;
    this.menu.firstChild.focus();
  }

  rename(id, title) {
    const box = h("input", { value: title, dir: "auto", maxLength: 200, "aria-label": "Chat title" });
    box.onkeydown = ({ key, isComposing }) => {
      if (key === "Escape") box.value = title;
      if ((key === "Enter" && !isComposing) || key === "Escape") box.blur();
    };
    box.onblur = () => {
      this.isRenaming = this.shown = false;
      this.actions.rename(id, box.value.trim() || title);
    };
    this.isRenaming = true;
    [...this.rows.children].find((row) => row.dataset.id === id)?.replaceChildren(box);
    box.focus();
    box.select();
  }
}
