// The page's half of a chat in a notebook. The kernel owns the chat: see notebook/_chat_view.py.

import { ChatView } from "./chat.js";
import { h } from "./dom.js";
import { patched } from "./patches.js";
import { savedElement } from "./saved.js";

/** By the host's text, since JupyterLab, Colab, VS Code and marimo each name their theme in another way. */
function isDark(element) {
  const [red, green, blue] = getComputedStyle(element).color.match(/[\d.]+/g) ?? [];
  return Number(red) + Number(green) + Number(blue) > 384;
}

/** Carries the unsent text across a reload of the page. Returns what ends that. */
function keepDraft(composer, key) {
  const store = () => composer.box.value && sessionStorage.setItem(key, composer.box.value);
  try {
    composer.box.value = sessionStorage.getItem(key) ?? "";
    sessionStorage.removeItem(key);
    addEventListener("pagehide", store);
  } catch {
    // A sandboxed frame has no storage.
  }
  return () => removeEventListener("pagehide", store);
}

export function mount({ model, el, kernel, press }) {
  const send = (message) => kernel.send(message);
  let state, version, newest, fetching;
  let chosen = {}; // what is on its way to the kernel
  const show = () => view.show({ ...state, settings: { ...state.settings, ...chosen } });
  const complain = (error) => view.composer.complain(error.message);
  const view = new ChatView({
    async ask({ index, ...question }) {
      const { sendButton } = view.composer;
      if (sendButton.hasAttribute("aria-busy")) return false; // an earlier question still waits for the kernel
      const argument = index === undefined ? question : { ...question, fromEnd: state.turns.length - index };
      await press(sendButton, async () => {
        await kernel.otherInputsArrived(); // a slider beside the chat may change its settings
        await send({ method: "ask", argument });
      });
      return true;
    },
    attach: (name, data) => send({ method: "attach", argument: { name, data } }),
    stop: (button) => press(button, () => send({ method: "stop" })).catch(complain),
    clear: (button) => press(button, () => send({ method: "clear" })).catch(complain),
    async choose(argument) {
      const mine = (chosen = { ...chosen, ...argument });
      show();
      await send({ method: "choose", argument }).catch(complain);
      if (chosen === mine) chosen = {};
      show();
    },
  });
  const root = h("div.root.notebook", { hidden: true }, view.element);
  const saved = savedElement(model, kernel);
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
      view.composer.changed(); // its box can be measured only now
      if (newest > version) fetchState(); // a change overtook the answer
    }, () => {}); // `catchUp` asks again for one that was lost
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
  function catchUp() {
    fetching = undefined; // its answer may have been lost with the connection
    if (kernel.state === "connected") fetchState();
  }
  kernel.addEventListener("change", catchUp);
  const forgetDraft = keepDraft(view.composer, `sideloop-draft-${model.get("view_id")}`);

  const followTheme = () => el.isConnected && root.classList.toggle("dark", isDark(el));
  const themeTimer = setInterval(followTheme, 500);
  requestAnimationFrame(followTheme);
  return {
    draft: () => view.composer.box.value,
    close() {
      clearInterval(themeTimer);
      kernel.removeEventListener("change", catchUp);
      forgetDraft();
    },
  };
}
