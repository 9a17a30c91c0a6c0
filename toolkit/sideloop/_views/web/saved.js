// A view's static form, as `View.save` in widget.py makes it. The class of its outer element says whose it is.

const OUTER_TAG = /^<div class="([\w-]+)" data-revision="(\d+)">/;
const UNFINISHED = /(<div class="sideloop-unfinished"[^>]*>)[^<]*/g;

export const liveMarker = (model) => `sideloop-saved-${model.get("view_id")}`;
export const copyMarker = (model) => `sideloop-copy-${model.get("view_id")}`;

/** The marker and the revision of a MIME bundle. Other outputs have neither. */
export function identify(bundle) {
  const [, marker, revision] = OUTER_TAG.exec([bundle["text/html"] ?? ""].flat().join("")) ?? [];
  return { marker, revision: Number(revision) };
}

/** The model's MIME bundle. What was unfinished when its kernel ended says so. */
export function savedBundle(model, kernel) {
  const bundle = model.get("saved");
  if (kernel.state !== "ended") return bundle;
  return { ...bundle, "text/html": bundle["text/html"].replace(UNFINISHED, "$1Stopped before its end.") };
}

/** That bundle for a cell which holds only a copy, under a note that says so. */
export function copiedBundle(model, kernel) {
  const bundle = savedBundle(model, kernel);
  const start = (tag) => tag.replace(liveMarker(model), copyMarker(model)) + model.get("copy_note");
  return { ...bundle, "text/html": bundle["text/html"].replace(OUTER_TAG, start) };
}

/** That bundle as an element, which has no marker and so is not taken for an output. */
export function savedElement(model, kernel) {
  const innerHTML = savedBundle(model, kernel)["text/html"].replace(OUTER_TAG, "<div>");
  return Object.assign(document.createElement("div"), { className: "jp-RenderedHTMLCommon", innerHTML });
}
