// Following one reply on the server, by asking for what is new until it is done.

import { patched } from "./patches.js";

const QUIET_MS = 150; // after an answer with no news
const UNWATCHED_MS = 2000;
const RETRY_MS = 1000;
const STOP_PATIENCE_MS = 3000;
const LOST = "The reply was cut off, since the server has been started again or keeps it no longer.";

export const pause = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

/** Ends a reply and lets the server forget it, as soon as the server can be reached. */
export async function release(server, id) {
  while (!(await server.call("stop", { id, forget: true }).catch(() => null))) await pause(UNWATCHED_MS);
}

export class Following {
  /**
   * It keeps `turn.reply` up to date, and outlasts any time without the server. It asks seldom unless `isWatched()`.
   * `turn.running` is the reply's id until it is done, so a reload can go on.
   */
  constructor(server, turn, isWatched, onChange) {
    Object.assign(this, { server, turn, isWatched, onChange, id: turn.running });
    this.ended = new Promise((resolve) => (this.resolve = resolve));
    this.follow();
  }

  async follow() {
    let version = null;
    while (this.turn.running) {
      const answer = await this.server.call("poll", { id: this.id, version }).catch(() => null);
      if (!this.turn.running) return;
      if (answer?.gone) return this.end({ error: LOST });
      if (answer) this.turn.reply = patched(this.turn.reply, answer.patches);
      else this.turn.reply.status = "Reconnecting to the server";
      version = answer?.version ?? null;
      if (this.turn.reply.done) return this.end();
      const hasNews = !answer || answer.patches.length > 0;
      if (hasNews) this.onChange();
      if (!answer) await this.rest(RETRY_MS);
      else if (!this.isWatched() && !this.isStopping) await this.rest(UNWATCHED_MS);
      else if (!hasNews) await this.rest(QUIET_MS);
    }
  }

  /** Until the time is up, which in a background tab can take a minute, or until `wake` is called. */
  rest(ms) {
    return new Promise((resolve) => {
      this.wake = resolve;
      setTimeout(resolve, ms);
    });
  }

  wake() {}

  end(explanation) {
    if (!this.turn.running) return;
    delete this.turn.running;
    Object.assign(this.turn.reply, { done: true }, explanation);
    this.resolve();
  }

  async stop() {
    this.isStopping = true;
    const seeTheEnd = async () => {
      await this.server.call("stop", { id: this.id });
      this.wake();
      await this.ended;
    };
    await Promise.race([seeTheEnd().catch(() => {}), pause(STOP_PATIENCE_MS)]);
    this.end({ note: "The reply was stopped." });
  }
}
