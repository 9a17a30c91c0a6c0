// One view's line to its kernel.

import { ConnectionError } from "./errors.js";

const UNANSWERED = "The connection dropped before the kernel answered. If nothing has happened, try again.";
const POLL_MS = 50;
const ENDINGS = ["restarting", "autorestarting", "dead"];
const INPUT_ROUNDS = 3; // a widget has one change on its way and one held back, and the user may add another meanwhile

/**
 * anywidget gives a script two seconds to start. After that it throws at every message for the model, though the script
 * still runs. This then hands the messages to ipywidgets directly, and resolves to whether it had to.
 */
async function restoreMessages(widget) {
  try {
    await widget._handle_comm_msg?.({ content: { data: {} } }); // with no method, it asks for nothing
    return false;
  } catch {
    const base = Object.getPrototypeOf(widget.constructor.prototype);
    widget.comm?.on_msg(base._handle_comm_msg.bind(widget));
    return true;
  }
}

/** Its `state` is "connected", "disconnected" or, for good, "ended". A new state is a "change" event. */
export class Kernel extends EventTarget {
  state = "connected";
  #model;
  #greeting;
  #waiting = new Map(); // for answers, by ticket
  #signals = [];

  constructor(model, greeting) {
    super();
    this.#model = model;
    this.#greeting = greeting;
    model.on("msg:custom", ({ ticket, result, error }) => {
      const promise = this.#waiting.get(ticket);
      this.#waiting.delete(ticket);
      if (error === undefined) promise?.resolve(result);
      else promise?.reject(new Error(error));
    });
    this.#watch(model.widget_manager?.context?.sessionContext);
    /** Resolves once messages arrive, and the model has made up for any that did not. */
    this.ready = this.#greet();
  }

  /** Resolves to what the view's `receive` returned. */
  async send(message) {
    await this.ready;
    return this.#request({ message });
  }

  /**
   * Resolves once the kernel has seen what the user did to other widgets, such as a slider. That waits behind a running
   * cell, which a view's own messages do not.
   */
  async otherInputsArrived() {
    const { kernel, _models: models = {} } = this.#model.widget_manager ?? {};
    if (!kernel) return;
    const widgets = (await Promise.allSettled(Object.values(models))).map(({ value }) => value);
    // An Output widget reports what a running cell prints, which is no input of the user's.
    const isWaiting = () => widgets.some((widget) => widget?.comm_live && widget._pending_msgs > 0 && !widget.has("outputs"));
    // A count stays up if its answer was lost. So requests that queue behind the changes put an end to the wait.
    for (let round = 0; round < INPUT_ROUNDS && isWaiting(); round++) {
      let isAnswered = false;
      const finish = () => (isAnswered = true);
      kernel.requestCommInfo({ target_name: "sideloop" }).then(finish, finish);
      this.addEventListener("change", finish, { once: true }); // the answer may be lost with the connection
      while (!isAnswered && isWaiting()) await new Promise((resolve) => setTimeout(resolve, POLL_MS));
    }
  }

  close() {
    for (const [signal, listener] of this.#signals.splice(0)) signal.disconnect(listener);
  }

  async #greet() {
    const widget = await this.#findWidget();
    if (widget?.comm_live === false) return this.#change("ended"); // it came from the notebook's file
    const hasMissedMessages = widget && (await restoreMessages(widget));
    const answer = this.#request(this.#greeting).catch(() => {}); // the kernel sends its state first
    if (hasMissedMessages) await answer;
  }

  /** ipywidgets' own model, of which anywidget shows only a part. Not every front end has one. */
  async #findWidget() {
    try {
      return await this.#model.widget_manager.get_model(this.#model.get("view_id"));
    } catch {
      return undefined;
    }
  }

  #request(content) {
    return new Promise((resolve, reject) => {
      const ticket = Math.random(); // every open page gets every answer
      this.#waiting.set(ticket, { resolve, reject });
      this.#model.send({ ticket, ...content });
    });
  }

  /** The kernel answers in order. So what has no answer after a fresh round trip was lost with the connection. */
  async #rejectLostRequests() {
    const tickets = [...this.#waiting.keys()];
    if (!tickets.length) return;
    await this.#model.widget_manager.kernel?.requestKernelInfo(); // only after this does JupyterLab send what it held back
    await this.#request(this.#greeting);
    for (const ticket of tickets) {
      this.#waiting.get(ticket)?.reject(new ConnectionError(UNANSWERED));
      this.#waiting.delete(ticket);
    }
  }

  #watch(session) {
    if (!session) return;
    const end = () => this.#change("ended");
    this.#signals = [
      [session.kernelChanged, end],
      [session.statusChanged, (_, status) => ENDINGS.includes(status) && end()],
      [session.iopubMessage, (_, { header }) => header.msg_type === "shutdown_reply" && end()], // to any page
      [session.connectionStatusChanged, (_, status) => this.#change(status === "connected" ? status : "disconnected")],
    ];
    for (const [signal, listener] of this.#signals) signal.connect(listener);
  }

  #change(state) {
    if (this.state === "ended" || this.state === state) return;
    this.state = state;
    if (state === "ended") this.close();
    if (state === "connected") this.#rejectLostRequests().catch(() => {}); // if it drops again, so does this run again
    this.dispatchEvent(new Event("change"));
  }
}
