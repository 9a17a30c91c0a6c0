// The page's half of a chat in a notebook. The kernel owns the chat: see notebook/_chat_view.py.

import { ChatView } from "./chat.js";
import { h } from "./dom.js";
import { patched } from "./patches.js";

/** By the host's text, since JupyterLab, Colab, VS Code and marimo each name their theme in another way. */
function isDark(element) {
  const [red, green, blue] = getComputedStyle(element).color.match(/[\d.]+/g) ?? [];
  return Number(red) + Number(green) + Number(blue) > 384;
}

export function mount({ model, el, send, press }) {
  let state, version, newest, fetching;
  let chosen = {}; // what is on its way to the kernel
  const show = () => view.show({ ...state, settings: { ...state.settings, ...chosen } });
  const view = new ChatView({
    async ask({ index, ...question }) {
      const { sendButton } = view.composer;
      if (sendButton.hasAttribute("aria-busy")) return false; // an earlier question still waits for the kernel
      const argument = index === undefined ? question : { ...question, fromEnd: state.turns.length - index };
      await press(sendButton, { method: "ask", argument });
      return true;
    },
    attach: (name, data) => send({ method: "attach", argument: { name, data } }),
    stop: (button) => press(button, { method: "stop" }),
    clear: (button) => press(button, { method: "clear" }),
    async choose(argument) {
      const mine = (chosen = { ...chosen, ...argument });
      show();
      await send({ method: "choose", argument });
      if (chosen === mine) chosen = {};
    },
  });
  const root = h("div.root.notebook", { hidden: true }, view.element);
  const saved = h("div.jp-RenderedHTMLCommon", { innerHTML: model.get("saved")["text/html"].replace(/^<div[^>]*>/, "<div>") });
  // JupyterLab does not see the focus move within a shadow root, and would take what is typed for its shortcuts.
  const holder = h("div", { onkeydown: (event) => event.stopPropagation() });
  holder.attachShadow({ mode: "open" }).append(h("style", {}, model.get("sheet")), root);
  el.append(saved, holder);

  function fetchState() {
    fetching ??= send({ method: "state" }).then((answer) => {
      ({ state, version } = structuredClone(answer));
      fetching = undefined;
      root.hidden = false;
      saved.remove();
      show();
      if (newest > version) fetchState(); // a change overtook the answer
    });
  }
  model.on("msg:custom", (message) => {
    if (!message.patches) return;
    newest = message.version;
    if (message.version !== version + 1) return fetchState();
    const changed = message.patches.filter(([, path]) => path[0] === "turns" && path.length > 1);
    state = patched(state, structuredClone(message.patches)); // other views of this chat get the same message
    for (const [, [, index]] of changed) state.turns[index] &&= { ...state.turns[index] }; // so that it is drawn again
    version = message.version;
    show();
  });
  fetchState();

  const followTheme = () => root.classList.toggle("dark", isDark(el));
  const themeTimer = setInterval(followTheme, 500);
  requestAnimationFrame(followTheme);
  return () => clearInterval(themeTimer);
}
