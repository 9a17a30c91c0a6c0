// Following one reply on the server, by asking for what is new until it is done.

import { patched } from "./patches.js";

const QUIET_MS = 150; // after an answer with no news
const UNWATCHED_MS = 2000;
const RETRY_MS = 1000;
const ANSWER_PATIENCE_MS = 10_000;
const STOP_PATIENCE_MS = 3000;
const LOST = "The reply was cut off, since the server has been started again or keeps it no longer.";

export const pause = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

/** Resolves to nothing if the call fails or takes too long. One that a closed lid cut off may never return. */
const answerInTime = (call) => Promise.race([call.catch(() => null), pause(ANSWER_PATIENCE_MS)]);

/** Ends a reply and lets the server forget it, as soon as the server can be reached. */
export async function release(server, id) {
  while (!(await answerInTime(server.call("stop", { id, forget: true })))) await pause(UNWATCHED_MS);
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
      const answer = await this.poll(version);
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

  /** `pollAfresh` gives up on it, as if it had brought no news. */
  poll(version) {
    return new Promise((resolve) => {
      this.pollAfresh = () => resolve({ patches: [], version });
      answerInTime(this.server.call("poll", { id: this.id, version })).then(resolve);
    });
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
      this.wake();
      await Promise.race([this.ended, pause(STOP_PATIENCE_MS / 2)]);
      this.pollAfresh(); // the server can be reached, so the poll that is on its way may be lost
      await Promise.race([this.ended, pause(STOP_PATIENCE_MS)]);
    };
    const isReached = await Promise.race([this.server.call("stop", { id: this.id }).catch(() => null), pause(STOP_PATIENCE_MS)]);
    if (isReached) await seeTheEnd();
    this.end({ note: "The reply was stopped." });
  }
}
