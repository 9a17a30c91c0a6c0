// Finding saved chats by their words: those of titles, messages, files and replies, in every version.

import { everyTurn } from "./versions.js";

const BEFORE_MATCH = 12; // characters of an excerpt
const EXCERPT = 80;

/** Without case or accents. */
function folded(text) {
  return text.normalize("NFKD").replace(/\p{Mn}/gu, "").toLowerCase().replaceAll("ς", "σ");
}

function textOf(chat) {
  const parts = everyTurn(chat.turns).flatMap(({ text, files, reply }) => [
    text,
    ...reply.rounds.flatMap((round) => [round.text, round.reasoning, ...round.calls.flatMap((call) => [call.arguments, call.result])]),
    ...files.flatMap((file) => [file.name, file.text]),
  ]);
  return [...parts, chat.title].filter(Boolean).join("\n");
}

/** The first line that has the word, from shortly before it. */
function excerpt({ text, searched }, word) {
  const linesBefore = searched.slice(0, searched.indexOf(word)).split("\n");
  const characters = [...text.split("\n", linesBefore.length).at(-1)];
  let start = 0;
  for (let left = linesBefore.at(-1).length - BEFORE_MATCH; left > 0 && start < characters.length; start++) {
    left -= folded(characters[start]).length;
  }
  const wordStart = characters.lastIndexOf(" ", start) + 1;
  if (start - wordStart < BEFORE_MATCH) start = wordStart;
  return (start ? "…" : "") + characters.slice(start, start + EXCERPT).join("");
}

export class Search {
  texts = new Map(); // by id. A chat is read at the first search, and again after it changes

  /** `read(id)` resolves to a chat. */
  constructor(read) {
    this.read = read;
  }

  forget(id) {
    this.texts.delete(id);
  }

  /** By id, an excerpt of each chat that has all the query's words. */
  async find(ids, query) {
    const words = folded(query).split(/\s+/).filter(Boolean);
    const found = new Map();
    for (const id of ids) {
      if (!this.texts.has(id)) this.texts.set(id, this.index(id));
      const indexed = await this.texts.get(id);
      if (words.every((word) => indexed.searched.includes(word))) found.set(id, excerpt(indexed, words[0] ?? ""));
    }
    return found;
  }

  async index(id) {
    const chat = await this.read(id);
    const text = chat ? textOf(chat) : "";
    return { text, searched: folded(text) };
  }
}
