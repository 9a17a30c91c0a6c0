// Laying a live view over the static HTML that JupyterLab shows for it.

function withClass(root, name) {
  return root.classList.contains(name) ? [root] : [...root.getElementsByClassName(name)];
}

/** Covers each output that has the marker, now or later. `addView(parent)` returns what takes that view away again. */
export class Covers {
  #removers = new Map(); // by the node that JupyterLab renders the HTML into
  #observer;

  constructor(marker, copyMarker, addView) {
    const visit = (root) => {
      for (const copy of withClass(root, copyMarker)) this.#uncover(copy.closest(".jp-RenderedHTML"));
      for (const saved of withClass(root, marker)) this.#cover(saved.closest(".jp-RenderedHTML"), addView);
    };
    this.#observer = new MutationObserver((records) => {
      for (const { addedNodes } of records) for (const node of addedNodes) if (node instanceof Element) visit(node);
    });
    this.#observer.observe(document.body, { childList: true, subtree: true });
    visit(document.body);
  }

  /** Those that are there stay. */
  addNoMore() {
    this.#observer.disconnect();
  }

  remove() {
    this.addNoMore();
    for (const host of this.#removers.keys()) this.#uncover(host);
  }

  #cover(host, addView) {
    if (!host || this.#removers.has(host)) return;
    // One that has only been scrolled out of the page is covered again when it returns.
    for (const other of this.#removers.keys()) if (!other.isConnected) this.#uncover(other);
    // Beside the host, since each write empties that, which would take the focus and the scroll position away.
    const panel = document.createElement("div");
    panel.className = "jp-OutputArea-output sideloop-cover";
    host.after(panel);
    const removeView = addView(panel);
    this.#removers.set(host, () => {
      removeView();
      panel.remove();
    });
  }

  #uncover(host) {
    this.#removers.get(host)?.();
    this.#removers.delete(host);
  }
}
