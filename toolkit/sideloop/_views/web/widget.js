// The page's half of `View` in widget.py.

import { h } from "./dom.js";
import { Kernel } from "./kernel.js";
import { notebookOf, Outputs } from "./outputs.js";
import { savedElement } from "./saved.js";

const SLOW_MS = 400;
const NOTICES = {
  disconnected: "There is no connection to the kernel. This goes on when it is back.",
  ended: "The kernel has ended. Run the cell again to start anew.",
};

/** Shows on the button that it waits for `work()`. */
async function press(button, work) {
  if (button.hasAttribute("aria-busy")) return undefined;
  button.setAttribute("aria-busy", "true");
  const timer = setTimeout(() => button.setAttribute("data-waiting", "waiting for the running cell"), SLOW_MS);
  try {
    return await work();
  } finally {
    clearTimeout(timer);
    button.removeAttribute("aria-busy");
    button.removeAttribute("data-waiting");
  }
}

/** What `mount` builds, for as long as the kernel lasts, and then the static form. */
class MountedView {
  #notice = h("div.sideloop-notice", { role: "status" });
  #body = h("div.sideloop-body");
  element = h("div.sideloop-view", {}, this.#notice, this.#body);
  #model;
  #kernel;
  #mounted;
  #listeners = [];

  constructor(mount, model, kernel) {
    this.#model = model;
    this.#kernel = kernel;
    // Keys pressed here are not the notebook's shortcuts. Those match the focused element itself, so it needs the mark.
    this.element.addEventListener("focusin", ({ target }) => (target.dataset.lmSuppressShortcuts = "true"));
    const on = (...listener) => {
      this.#listeners.push(listener);
      model.on(...listener);
    };
    this.#mounted = mount({ model: { get: (name) => model.get(name), on }, el: this.#body, kernel, press });
    kernel.addEventListener("change", this.#showKernel);
    this.#showKernel();
  }

  close() {
    this.#kernel.removeEventListener("change", this.#showKernel);
    for (const listener of this.#listeners.splice(0)) this.#model.off(...listener);
    this.#mounted?.close();
    this.#mounted = undefined;
  }

  #showKernel = () => {
    const { state } = this.#kernel;
    this.element.dataset.kernel = state;
    this.#notice.textContent = NOTICES[state] ?? "";
    if (state !== "ended") return;
    const draft = this.#mounted?.draft();
    this.close();
    this.#body.replaceChildren(savedElement(this.#model, this.#kernel));
    if (draft) this.#body.append(h("div.sideloop-draft", {}, h("b", {}, "Not sent"), h("div", { dir: "auto" }, draft)));
  };
}

/** A cell that is moved gets new outputs. So the view that was last taken away is used again, with all that was typed. */
class Views {
  #make;
  #spare;
  #isClosed = false;

  constructor(make) {
    this.#make = make;
  }

  /** Returns what takes it away again. */
  addTo = (parent) => {
    const view = this.#spare ?? this.#make();
    this.#spare = undefined;
    parent.append(view.element);
    return () => {
      view.element.remove();
      this.#spare?.close();
      this.#spare = view;
      if (this.#isClosed) view.close();
    };
  };

  close() {
    this.#isClosed = true;
    this.#spare?.close();
  }
}

export function widget(mount) {
  let views, outputs;
  return {
    initialize({ model }) {
      const editsOutputs = Boolean(notebookOf(model));
      const kernel = new Kernel(model, { editsOutputs });
      views = new Views(() => new MountedView(mount, model, kernel));
      if (editsOutputs) outputs = new Outputs(model, kernel, views.addTo);
      return () => {
        outputs?.stop();
        views.close();
        kernel.close();
      };
    },
    render({ el }) {
      setTimeout(() => outputs?.write());
      return views.addTo(el);
    },
  };
}
