// Following one reply on the server, by asking for what is new until it is done.

import { patched } from "./patches.js";

const RETRIES = 10; // a second apart
const STOP_PATIENCE_MS = 3000;

export const pause = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

export class Following {
  /** It keeps `turn.reply` up to date. `turn.running` is the reply's id until it is done, so a reload can go on. */
  constructor(call, turn, onChange) {
    Object.assign(this, { call, turn, onChange, id: turn.running });
    this.ended = new Promise((resolve) => (this.resolve = resolve));
    this.follow();
  }

  async follow() {
    for (let version = null, failures = 0; !this.turn.reply.done; ) {
      const answer = await this.call("poll", { id: this.id, version }).catch(() => null);
      if (!this.turn.running) return;
      if (answer?.gone || (!answer && ++failures > RETRIES)) return this.end("The reply was cut off, since the server lost it.");
      if (answer) [this.turn.reply, version, failures] = [patched(this.turn.reply, answer.patches), answer.version, 0];
      else [this.turn.reply.status, version] = ["Reconnecting", null];
      this.onChange();
      if (!answer) await pause(1000);
    }
    this.end();
  }

  end(error) {
    if (!this.turn.running) return;
    delete this.turn.running;
    Object.assign(this.turn.reply, { done: true }, error && { error });
    this.call("stop", { id: this.id, forget: true }).catch(() => {});
    this.resolve();
  }

  async stop() {
    const asked = this.call("stop", { id: this.id }).then(() => this.ended, () => {});
    await Promise.race([asked, pause(STOP_PATIENCE_MS)]);
    this.end();
  }
}
