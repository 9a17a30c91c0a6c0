// This tab's line to the server. See service.py.

import { ConnectionError } from "./errors.js";
import { randomId } from "./store.js";

const UNREACHABLE = "The server cannot be reached. If it has been started again, reload this page: your message is kept.";

export class Server {
  tab = randomId(); // the server holds a reply for as long as one of the tabs that follow it is open

  /** `send({method, argument})` is Gradio's function, which resolves to nothing when it fails. */
  constructor(send) {
    this.send = send;
    addEventListener("pagehide", () => this.leave());
  }

  /** Throws an Error whose message is for the user. */
  async call(method, argument = {}) {
    const answer = await this.send({ method, argument: { ...argument, tab: this.tab } }).catch(() => null);
    if (!answer) throw new ConnectionError(UNREACHABLE);
    if (answer.error) throw new Error(answer.error);
    return answer;
  }

  /** The request that `call` would make, but one that outlives the page. */
  leave() {
    const { root, api_prefix: prefix, components } = window.gradio_config;
    const data = { method: "leave", argument: { tab: this.tab } };
    for (const { id } of components.filter(({ props }) => props.elem_classes?.includes("sideloop-chat"))) {
      const body = JSON.stringify({ component_id: id, fn_name: "call", session_hash: "leaving", data });
      const headers = { "Content-Type": "application/json" };
      fetch(`${root}${prefix}/component_server/`, { method: "POST", headers, body, credentials: "include", keepalive: true }).catch(() => {});
    }
    this.tab = randomId(); // in case the Back button brings this page to life again
  }
}

export async function loginName() {
  const { root, api_prefix: prefix, username } = window.gradio_config;
  return username ?? (await fetch(`${root}${prefix}/user`, { credentials: "include" })).json();
}
