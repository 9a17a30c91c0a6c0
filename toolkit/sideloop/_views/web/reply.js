// A reply: for each round its thinking, its text or tokens, and its calls.

import { copyButton, h, keepViews, setText } from "./dom.js";
import { TokenView } from "./tokens.js";

/** Blocks of HTML that Python rendered, in which a model's own tags are text. Only changed ones are drawn. */
class Prose {
  element = h("div.prose");
  views = [];

  show(blocks = []) {
    keepViews(this.element, this.views, blocks.length, () => ({ element: h("div.block") }));
    this.element.hidden = !blocks.length;
    this.views.forEach((view, index) => {
      if (view.html === blocks[index]) return;
      view.element.innerHTML = view.html = blocks[index];
      for (const link of view.element.querySelectorAll("a")) Object.assign(link, { target: "_blank", rel: "noreferrer" });
      for (const table of view.element.querySelectorAll("table")) wrap(table, h("div.scroller", { tabIndex: 0 }));
      for (const code of view.element.querySelectorAll("pre > code")) {
        const language = h("span", {}, code.className.replace("language-", ""));
        const copy = copyButton("Copy the code", () => code.textContent);
        wrap(code.parentNode, h("div.code", {}, h("div.code-head", {}, language, copy)));
      }
    });
  }
}

function wrap(inner, outer) {
  inner.replaceWith(outer);
  outer.append(inner);
}

class CallView {
  name = h("code");
  state = h("span.faint");
  arguments = h("pre");
  result = h("pre");
  element = h(
    "details.call",
    {},
    h("summary", {}, this.name, this.state),
    h("small", {}, "Arguments"),
    this.arguments,
    h("small", {}, "Result"),
    this.result,
  );

  show(call, done) {
    setText(this.name, call.name);
    setText(this.arguments, call.arguments);
    setText(this.result, call.result ?? "None");
    const hasFailed = call.result?.startsWith("Error: ");
    setText(this.state, call.result === null ? (done ? "not run" : "running") : hasFailed ? "failed" : "ran");
    this.state.classList.toggle("pulse", call.result === null && !done);
  }
}

class RoundView {
  summary = h("summary", { onclick: () => (this.isUsersToFold = true) });
  reasoning = new Prose();
  thinking = h("details.thinking", {}, this.summary, this.reasoning.element);
  answer = new Prose();
  calls = h("div");
  callViews = [];

  constructor(onChoose) {
    this.onChoose = onChoose;
    this.tokens = new TokenView();
    this.element = h("div.round", {}, this.thinking, this.answer.element, this.tokens.element, this.calls);
  }

  show(round, { done, showsTokens, canBranch }) {
    const asTokens = showsTokens && Boolean(round.pieces?.length);
    const isThinking = !done && !round.text && !round.calls.length;
    this.thinking.hidden = asTokens || !round.reasoning;
    if (!this.isUsersToFold) this.thinking.open = isThinking;
    setText(this.summary, round.reasoning && "Thinking");
    this.summary.classList.toggle("pulse", isThinking);
    this.reasoning.show(round.reasoning_html);
    this.answer.show(asTokens ? [] : round.html);
    this.tokens.element.hidden = !asTokens;
    this.tokens.onChoose = canBranch ? this.onChoose : undefined;
    if (asTokens) this.tokens.show(round.pieces);
    keepViews(this.calls, this.callViews, round.calls.length, () => new CallView());
    this.callViews.forEach((view, index) => view.show(round.calls[index], done));
  }
}

export class ReplyView {
  element = h("div.reply", { role: "article", "aria-label": "Reply" });
  views = [];

  constructor(onBranch) {
    this.onBranch = onBranch;
  }

  show(reply, options) {
    const make = (round) => new RoundView((tokenIds) => this.onBranch({ round, token_ids: tokenIds }));
    keepViews(this.element, this.views, reply.rounds.length, make);
    this.views.forEach((view, index) => view.show(reply.rounds[index], { ...options, done: reply.done }));
    this.element.hidden = !reply.rounds.some((round) => round.text || round.reasoning || round.calls.length);
    this.element.setAttribute("aria-busy", !reply.done);
  }
}
