// In JupyterLab and Notebook 7, a view's output is only ever its static HTML, and the live view is laid over that.
// A saved widget output would be an error under any other kernel, and the kernel's own updates of an output no longer
// reach a page that has been reloaded. Widget state does, so the page writes the output itself.

const WIDGET_MIME = "application/vnd.jupyter.widget-view+json";
const WRITE_MS = 1000;

/** Returns whether any cell has the view among its own outputs. */
function writeOutputs(notebook, marker, data) {
  let isFound = false;
  for (const { outputs } of notebook.cells) {
    for (let index = 0; index < (outputs?.length ?? 0); index++) {
      const shown = outputs.get(index).data;
      const html = [shown["text/html"] ?? ""].flat().join("");
      if (!html.startsWith(`<div class="${marker}">`)) continue;
      isFound = true;
      if (WIDGET_MIME in shown || html !== data["text/html"]) {
        outputs.set(index, { output_type: "display_data", data, metadata: {} });
      }
    }
  }
  return isFound;
}

/** Lays a view from `build(el)` over each output that has the marker, now or later. Returns what removes them. */
function coverOutputs(marker, build) {
  const covers = new Map(); // by the node that JupyterLab renders the HTML into
  function uncover(host) {
    covers.get(host)();
    covers.delete(host);
  }
  function cover(root) {
    for (const saved of root.classList.contains(marker) ? [root] : root.getElementsByClassName(marker)) {
      const host = saved.closest(".jp-RenderedHTML");
      if (!host || covers.has(host)) continue;
      for (const other of covers.keys()) if (!other.parentNode) uncover(other);
      // Beside the host, since each write empties that, which would take the focus and the scroll position away.
      const panel = document.createElement("div");
      panel.className = "jp-OutputArea-output sideloop-cover";
      host.after(panel);
      const cleanUp = build(panel.appendChild(document.createElement("div")));
      covers.set(host, () => {
        cleanUp();
        panel.remove();
      });
    }
  }
  const observer = new MutationObserver((records) => {
    for (const { addedNodes } of records) for (const node of addedNodes) if (node instanceof Element) cover(node);
  });
  observer.observe(document.body, { childList: true, subtree: true });
  cover(document.body);
  return () => {
    observer.disconnect();
    for (const host of covers.keys()) uncover(host);
  };
}

/** Returns nothing where the front end has no such notebook. */
export function keepOutputs(model, build) {
  const context = model.widget_manager?.context;
  if (!context?.model?.cells || !context.saveState) return undefined;
  let timer, uncover, isStopped;
  const marker = () => `sideloop-saved-${model.get("view_id")}`;

  function write() {
    timer = clearTimeout(timer);
    return !isStopped && !context.isDisposed && writeOutputs(context.model, marker(), model.get("saved"));
  }
  function beforeSave(_, state) {
    if (state === "started") write();
  }
  function stop() {
    write();
    isStopped = true;
    uncover?.();
    context.saveState.disconnect(beforeSave);
    context.disposed.disconnect(stop);
  }
  function finish() {
    // What shows and is in no cell's outputs is in an Output widget. That cannot be written, so its cover stays.
    if (write() || !document.getElementsByClassName(marker()).length) stop();
  }
  async function start() {
    await context.ready;
    const { comm_live: hasKernel } = await model.widget_manager.get_model(model.get("view_id"));
    isStopped ||= !hasKernel; // it came from the notebook's file
    if (isStopped || model.get("finished")) return stop();
    write();
    uncover = coverOutputs(marker(), build);
    context.saveState.connect(beforeSave);
  }

  model.on("change:saved", () => (timer ??= setTimeout(write, WRITE_MS)));
  model.on("change:finished", finish);
  model.on("comm_live_update", stop); // as when the kernel restarts
  context.disposed.connect(stop);
  start();
  return { write, stop };
}
