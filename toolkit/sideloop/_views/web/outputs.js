// In JupyterLab and Notebook 7, a view's output is only ever its static HTML, and the live view is laid over that.
// A saved widget output would be an error under any other kernel, and the kernel's own updates of an output no longer
// reach a page that has been reloaded. Widget state does, so the page writes the output itself.

import { Covers } from "./covers.js";
import { copiedBundle, copyMarker, identify, liveMarker, savedBundle } from "./saved.js";

const WIDGET_MIME = "application/vnd.jupyter.widget-view+json";
const WRITE_MS = 1000;

/** The notebook's document, where the front end has one that can be written. */
export function notebookOf(model) {
  const context = model.widget_manager?.context;
  return context?.model?.cells && context.saveState ? context : undefined;
}

/** Keeps a view's outputs up to date and covered, and tells the kernel which cells show it: see cells.py. */
export class Outputs {
  #model;
  #kernel;
  #context;
  #covers;
  #timer;
  #isStarted = false;
  #isStopped = false;
  #reported = [];
  #lastCells = []; // the latest report that was not empty

  constructor(model, kernel, addView) {
    this.#model = model;
    this.#kernel = kernel;
    this.#context = notebookOf(model);
    this.#start(addView);
  }

  /** Returns whether any cell has the view among its own outputs. */
  write = () => {
    this.#timer = clearTimeout(this.#timer);
    if (!this.#isStarted || this.#context.isDisposed) return false;
    const outputs = this.#findOutputs();
    const cells = this.#showingCells(outputs);
    for (const output of outputs) this.#writeOutput(output, cells.includes(output.cell.id));
    if (!this.#isStopped) this.#report(cells);
    else if (!this.#isAway()) this.#context.model.cells.changed.disconnect(this.#writeSoon);
    return outputs.length > 0;
  };

  /** Leaves the static form. A cell that is cut or deleted just now still gets that when it comes back. */
  stop = () => {
    this.#isStopped = true;
    this.write();
    this.#covers?.remove();
    this.#context.saveState.disconnect(this.#beforeSave);
    this.#context.disposed.disconnect(this.stop);
  };

  async #start(addView) {
    const model = this.#model;
    await Promise.all([this.#context.ready, this.#kernel.ready]);
    if (this.#kernel.state === "ended" || this.#context.isDisposed) return;
    this.#isStarted = true;
    if (this.#isStopped || model.get("finished")) return this.stop();
    this.write();
    this.#covers = new Covers(liveMarker(model), copyMarker(model), addView);
    model.on("change:saved", () => (this.#timer ??= setTimeout(this.write, WRITE_MS)));
    model.on("change:cell_ids", this.write);
    model.on("change:finished", () => {
      // What shows and is in no cell's outputs is in an Output widget. That cannot be written, so its cover stays.
      if (this.write() || !document.getElementsByClassName(liveMarker(model)).length) this.stop();
    });
    this.#kernel.addEventListener("change", () => {
      this.write();
      if (this.#kernel.state === "ended") this.#covers.addNoMore();
    });
    this.#context.model.cells.changed.connect(this.#writeSoon);
    this.#context.saveState.connect(this.#beforeSave);
    this.#context.disposed.connect(this.stop);
  }

  #writeSoon = () => queueMicrotask(this.write); // once the whole edit is done

  #beforeSave = (_, state) => state === "started" && this.write();

  #findOutputs() {
    const markers = [liveMarker(this.#model), copyMarker(this.#model)];
    const found = [];
    for (const cell of this.#context.model.cells) {
      for (let index = 0; index < (cell.outputs?.length ?? 0); index++) {
        const bundle = cell.outputs.get(index).data;
        const { marker, revision } = identify(bundle);
        if (markers.includes(marker)) found.push({ cell, index, bundle, revision, isCopy: marker === markers[1] });
      }
    }
    return found;
  }

  #existing(cellIds) {
    return Array.from(this.#context.model.cells, (cell) => cell.id).filter((id) => cellIds.includes(id));
  }

  #isAway() {
    return this.#lastCells.length > 0 && !this.#existing(this.#lastCells).length;
  }

  /** The ids of the cells in which the view is live. Those that displayed it count, since it may be in a layout there. */
  #showingCells(outputs) {
    const displaying = this.#existing(this.#model.get("cell_ids"));
    const holding = outputs.map(({ cell }) => cell.id);
    if (!this.#model.get("copy_note")) return [...new Set([...displaying, ...holding])];
    if (displaying.length) return displaying;
    const heir = holding.find((id) => this.#reported.includes(id)) ?? holding[0];
    return heir ? [heir] : [];
  }

  #writeOutput({ cell, index, bundle, revision, isCopy }, isLive) {
    if (isCopy && !isLive) return;
    let data = (isLive ? savedBundle : copiedBundle)(this.#model, this.#kernel);
    if (isLive && revision > identify(data).revision) {
      data = { ...bundle }; // the kernel has written something that the model has not got yet
      delete data[WIDGET_MIME];
    }
    if (WIDGET_MIME in bundle || String(bundle["text/html"]) !== String(data["text/html"])) {
      cell.outputs.set(index, { output_type: "display_data", data, metadata: {} });
    }
  }

  /** A page that has never had the view, such as another notebook on the same kernel, says nothing. */
  #report(cells) {
    if (cells.join() === this.#reported.join() || this.#kernel.state === "ended") return;
    this.#reported = cells;
    if (cells.length) this.#lastCells = cells;
    this.#model.send({ cells });
  }
}
