// Building elements. Strings become text, never markup.

export function h(tagAndClasses, properties = {}, ...children) {
  const [tag, ...classes] = tagAndClasses.split(".");
  const element = document.createElement(tag);
  element.classList.add(...classes);
  for (const [name, value] of Object.entries(properties)) {
    if (name.includes("-") || name === "role") element.setAttribute(name, value);
    else element[name] = value;
  }
  element.append(...children.filter(Boolean));
  return element;
}

// Strokes on a grid of 24.
const ICONS = {
  send: "M12 19V5M6 11l6-6 6 6",
  stop: "M8 8h8v8H8z",
  attach: "M17 8v8a5 5 0 0 1-10 0V6.5a3.3 3.3 0 0 1 6.6 0V15a1.6 1.6 0 0 1-3.2 0V8",
  copy: "M9 9h11v11H9zM5 15H4V4h11v1",
  done: "M5 13l4 4L19 7",
  edit: "M4 20l1-4L16 5l3 3L8 19zM14 7l3 3",
  retry: "M19 12a7 7 0 1 1-2.2-5.1M18 3v4.5h-4.5",
  tokens: "M4 6h11M4 12h16M4 18h6",
  settings: "M4 8h9M17 8h3M4 16h3M11 16h9M15 5.5v5M9 13.5v5",
  clear: "M9 19l-5-5L14 4l6 6-9 9zM9 9l6 6M11 19h9",
  delete: "M5 7h14M10 4h4M7 7l1 13h8l1-13",
  export: "M12 4v11M7 10l5 5 5-5M5 20h14",
  import: "M12 15V4M7 9l5-5 5 5M5 20h14",
  search: "M10.5 4a6.5 6.5 0 1 0 0 13 6.5 6.5 0 0 0 0-13M15.5 15.5L20 20",
  menu: "M4 5h16v14H4zM9.5 5v14",
  new: "M12 5v14M5 12h14",
  close: "M6 6l12 12M18 6L6 18",
  more: "M6 12h.01M12 12h.01M18 12h.01",
  before: "M14 7l-5 5 5 5",
  after: "M10 7l5 5-5 5",
  down: "M12 5v14M6 13l6 6 6-6",
  think: "M9.5 20h5M9.5 16.5c0-2.5-3.5-3.5-3.5-7a6 6 0 0 1 12 0c0 3.5-3.5 4.5-3.5 7z",
};

export function icon(name) {
  const span = h(`span.icon.icon-${name}`, { "aria-hidden": true });
  span.innerHTML = `<svg viewBox="0 0 24 24"><path d="${ICONS[name]}"/></svg>`;
  return span;
}

export function iconButton(name, label, onclick) {
  return h("button.plain", { type: "button", title: label, "aria-label": label, onclick }, icon(name));
}

export function copyButton(label, text) {
  const button = iconButton("copy", label, async () => {
    if (navigator.clipboard) await navigator.clipboard.writeText(text());
    else copyOverPlainHttp(text());
    button.replaceChildren(icon("done"));
    setTimeout(() => button.replaceChildren(icon("copy")), 1200);
  });
  return button;
}

function copyOverPlainHttp(text) {
  const fill = (event) => {
    event.clipboardData.setData("text/plain", text);
    event.preventDefault();
  };
  document.addEventListener("copy", fill, { once: true });
  document.execCommand("copy");
}

/** Leaves an unchanged element alone, and so keeps a selection in it. An empty one is hidden. */
export function setText(element, text) {
  if (element.textContent !== (text || "")) element.textContent = text || "";
  element.hidden = !text;
}

/** Gives `parent` one view for each item. A view has an `element`. */
export function keepViews(parent, views, count, make) {
  while (views.length > count) views.pop().element.remove();
  while (views.length < count) parent.append(views[views.push(make(views.length)) - 1].element);
}

export function fitHeight(box) {
  box.style.height = "auto";
  if (box.scrollHeight) box.style.height = `${box.scrollHeight}px`;
}

/** Not the Enter that ends an input method's composition, nor that of a phone, which has no Shift for a new line. */
export function isSubmitKey(event) {
  const isComposing = event.isComposing || event.keyCode === 229;
  return event.key === "Enter" && !event.shiftKey && !isComposing && !matchMedia("(any-hover: none) and (pointer: coarse)").matches;
}

/** A click handler that lets the second click of a double click pass, which may land on a button that has just appeared. */
export function singleClick(act) {
  return (event) => (event.detail > 1 ? event.preventDefault() : act(event));
}

/** When the focused element within `area` is removed, hidden or disabled, the focus goes to `successorOf(thatElement)`. */
export function keepFocus(area, successorOf) {
  let focused;
  function check() {
    if (!focused) return;
    const isUsable = focused.isConnected && !focused.disabled && focused.getClientRects().length > 0;
    const isStillFocused = area.getRootNode().activeElement === focused;
    if (isUsable && isStillFocused) return;
    const lost = focused;
    focused = undefined;
    if (!isUsable && (isStillFocused || document.activeElement === document.body)) successorOf(lost).focus({ preventScroll: true });
  }
  area.addEventListener("focusin", ({ target }) => (focused = target));
  area.addEventListener("focusout", () => setTimeout(check));
  new MutationObserver(check).observe(area, { subtree: true, childList: true, attributeFilter: ["hidden", "disabled"] });
}
