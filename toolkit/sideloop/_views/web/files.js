// How an attached file shows: in a message, and in its chip before that is sent.

import { h } from "./dom.js";

const picture = (file) => h("img", { src: file.thumbnail, alt: file.name, title: file.name });

export function fileView(file) {
  if (file.thumbnail) return picture(file);
  const text = file.text ? [h("pre", { dir: "auto" }, file.text)] : [];
  const folded = h("details.file", {}, h("summary", {}, file.name), ...text, ...(file.pages ?? []).map(picture));
  return file.note ? h("div.noted-file", {}, folded, h("small", {}, file.note)) : folded;
}

/** What a chip says below the name of a file that has been read. `useSource()` attaches a web page as code instead. */
export function chipNote(name, file, useSource) {
  if (!file.note) return [];
  const offersSource = useSource && /\.(html?|xhtml)$/i.test(name);
  const offer = offersSource ? [" ", h("button", { type: "button", onclick: useSource }, "Attach its source")] : [];
  return [h("small.file-note", {}, file.note, ...offer)];
}
