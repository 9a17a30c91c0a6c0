// The page's half of `View` in widget.py.

import { keepOutputs } from "./outputs.js";

const SLOW_MS = 400;

/** Returns `send(message)`, which resolves to the kernel's answer. */
function sender(model) {
  const waiting = new Map();
  model.on("msg:custom", ({ ticket, result, error }) => {
    const promise = waiting.get(ticket);
    waiting.delete(ticket);
    if (error === undefined) promise?.resolve(result);
    else promise?.reject(new Error(error));
  });
  return (message) =>
    new Promise((resolve, reject) => {
      const ticket = Math.random(); // every open page gets every answer
      waiting.set(ticket, { resolve, reject });
      model.send({ ticket, message });
    });
}

function build(mount, model, el) {
  const send = sender(model);
  async function press(button, message) {
    if (button.hasAttribute("aria-busy")) return undefined;
    button.setAttribute("aria-busy", "true");
    const timer = setTimeout(() => button.setAttribute("data-waiting", "waiting for the running cell"), SLOW_MS);
    try {
      return await send(message);
    } finally {
      clearTimeout(timer);
      button.removeAttribute("aria-busy");
      button.removeAttribute("data-waiting");
    }
  }
  el.classList.add("sideloop-view");
  el.dataset.lmSuppressShortcuts = "true"; // keys typed here are not JupyterLab's
  return mount({ model, el, send, press });
}

/** Like `build`, for a view that anywidget does not know of, and whose listeners it would therefore never remove. */
function buildAlone(mount, model, el) {
  const listeners = [];
  const on = (...listener) => {
    listeners.push(listener);
    model.on(...listener);
  };
  const cleanUp = build(mount, { ...model, on }, el);
  return () => {
    for (const listener of listeners) model.off(...listener);
    cleanUp?.();
  };
}

export function widget(mount) {
  let outputs;
  return {
    initialize({ model }) {
      outputs = keepOutputs(model, (el) => buildAlone(mount, model, el));
      model.send({ editsOutputs: Boolean(outputs) });
      return outputs?.stop;
    },
    render({ model, el }) {
      setTimeout(() => outputs?.write());
      return build(mount, model, el);
    },
  };
}
