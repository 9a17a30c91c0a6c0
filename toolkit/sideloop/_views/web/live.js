// The page's half of `LiveView` in live.py. The kernel sends HTML, in which all that a model or a user wrote is escaped.

import { TokenView } from "./tokens.js";

const PAGES_OWN = ["data-is-touched", "data-lm-suppress-shortcuts"]; // attributes that the kernel knows nothing of

/** Changes only what differs, so that a button under the pointer, a selection and an opened fold all stay. */
function patch(shown, wanted) {
  const nodes = [...wanted.childNodes];
  while (shown.childNodes.length > nodes.length) shown.lastChild.remove();
  nodes.forEach((node, index) => {
    const old = shown.childNodes[index];
    if (!old) shown.append(node);
    else if (identity(old) !== identity(node)) old.replaceWith(node);
    else if (node instanceof Text) {
      if (node.data.startsWith(old.data)) old.appendData(node.data.slice(old.length));
      else old.data = node.data;
    } else if (!node.dataset.tokens) {
      if (node.localName !== "button") patchAttributes(old, node);
      patch(old, node);
    }
  });
}

function identity(node) {
  return [node.nodeName, node.dataset?.stop, node.dataset?.tokens].join();
}

function patchAttributes(shown, wanted) {
  for (const name of new Set([...shown.getAttributeNames(), ...wanted.getAttributeNames()])) {
    const value = wanted.getAttribute(name);
    if (value === shown.getAttribute(name) || (name === "open" && shown.dataset.isTouched)) continue;
    if (value !== null) shown.setAttribute(name, value);
    else if (!PAGES_OWN.includes(name)) shown.removeAttribute(name);
  }
}

export function mount({ model, el, kernel, press }) {
  const content = Object.assign(document.createElement("div"), { className: "sideloop-live jp-RenderedHTMLCommon" });
  const note = Object.assign(document.createElement("div"), { className: "sideloop-note", role: "status" });
  const template = document.createElement("template");
  const tokenViews = new WeakMap();
  el.append(content, note);

  async function choose(key, pieces, tokenIds) {
    // A reply that began with `reply_start` has no pieces for those tokens.
    const message = { tokens: key, place: pieces[0].start + tokenIds.length - 1, choice: tokenIds.at(-1) };
    note.textContent = "Waiting for the running cell…";
    note.classList.add("sideloop-late");
    const problem = await kernel.send(message).then(() => "", (error) => error.message);
    note.classList.remove("sideloop-late");
    note.textContent = problem;
  }

  function draw() {
    template.innerHTML = model.get("html");
    patch(content, template.content);
    for (const place of content.querySelectorAll("[data-tokens]")) {
      const key = place.dataset.tokens;
      const { pieces = [], canChoose } = model.get("tokens")[key] ?? {};
      if (!tokenViews.has(place)) {
        tokenViews.set(place, new TokenView());
        place.append(tokenViews.get(place).element);
      }
      const view = tokenViews.get(place);
      view.onChoose = canChoose ? (tokenIds) => choose(key, pieces, tokenIds) : undefined;
      view.show(pieces);
    }
  }

  content.addEventListener("click", ({ target }) => {
    const button = target.closest("[data-stop]");
    if (button) press(button, () => kernel.send({ stop: button.dataset.stop }));
    if (target.closest("summary")) target.closest("details").dataset.isTouched = "true";
  });
  model.on("change:html", draw);
  model.on("change:tokens", draw);
  draw();
}
