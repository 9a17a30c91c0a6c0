// A reply's tokens, coloured by probability, with each one's alternatives in a popover.

function percent(p) {
  return p < 0.0005 ? "<0.1%" : `${(100 * p).toFixed(1)}%`;
}

// From orange to blue, which colour-blind readers can tell apart, and translucent to suit any theme.
function tokenColour(p) {
  return p > 0.5 ? `rgba(60, 140, 255, ${0.6 * (p - 0.5)})` : `rgba(255, 120, 0, ${1.1 * (0.5 - p)})`;
}

function visibleToken(text) {
  return text.replace(/^ +| +$/g, (spaces) => "␣".repeat(spaces.length)).replaceAll("\n", "↵").replaceAll("\t", "⇥");
}

export class TokenView {
  // `onChoose(tokenIds)` gets the reply up to and with the chosen alternative. Without it, they only show.
  constructor(onChoose) {
    this.onChoose = onChoose;
    this.pieces = [];
    this.element = Object.assign(document.createElement("div"), { className: "sl-tokens" });
    this.text = Object.assign(document.createElement("div"), { className: "sl-token-text", tabIndex: 0 });
    this.text.setAttribute("role", "group");
    this.text.setAttribute("aria-label", "Tokens. Arrow keys choose one, and Enter shows its alternatives.");
    this.popover = Object.assign(document.createElement("div"), { className: "sl-alternatives", popover: "auto" });
    this.element.append(this.text, this.popover);
    this.popover.onbeforetoggle = () => {
      if (this.popover.matches(":focus-within")) this.text.focus({ preventScroll: true });
    };
    this.text.onclick = ({ target }) => target !== this.text && this.open([...this.text.children].indexOf(target));
    this.text.onkeydown = (event) => {
      const step = { ArrowLeft: -1, ArrowRight: 1, Enter: 0 }[event.key];
      if (step === undefined || !this.pieces.length) return;
      event.preventDefault();
      event.stopPropagation();
      const index = Math.max(0, Math.min(this.pieces.length - 1, (this.selected ?? -step) + step));
      step ? this.select(index) : this.open(index);
    };
  }

  // Pieces as tokens.py makes them. Only those that are new are drawn.
  show(pieces) {
    const same = (a, b) => a === b || (b && a.p === b.p && a.ids.join() === b.ids.join());
    let kept = 0;
    while (kept < this.pieces.length && same(this.pieces[kept], pieces[kept])) kept++;
    while (this.text.children.length > kept) this.text.lastChild.remove();
    for (const piece of pieces.slice(kept)) {
      const span = Object.assign(document.createElement("span"), { className: "sl-token" });
      span.textContent = piece.text.replaceAll("\n", "↵\n");
      span.title = piece.alternatives.map(({ text, p }) => `${percent(p)}  ${visibleToken(text)}`).join("\n");
      span.style.background = tokenColour(piece.p);
      this.text.append(span);
    }
    this.pieces = [...pieces];
  }

  select(index) {
    this.text.children[this.selected]?.classList.remove("sl-selected");
    this.text.children[(this.selected = index)].classList.add("sl-selected");
  }

  open(index) {
    this.select(index);
    const { ids, alternatives } = this.pieces[index];
    const before = this.pieces.slice(0, index).flatMap((piece) => piece.ids);
    const heading = document.createElement("small");
    heading.textContent = this.onChoose ? "Choose a token to continue from it" : "The likeliest tokens here";
    const rows = alternatives.map(({ id, text, p }) => {
      const row = Object.assign(document.createElement("button"), { type: "button", disabled: !this.onChoose });
      row.append(Object.assign(document.createElement("code"), { textContent: visibleToken(text) }), percent(p));
      row.style.setProperty("--share", `${100 * p}%`);
      row.setAttribute("aria-current", id === ids[0]);
      row.onclick = () => {
        this.popover.hidePopover();
        this.onChoose([...before, id]);
      };
      return row;
    });
    this.popover.replaceChildren(heading, ...rows);
    this.popover.showPopover();
    const token = this.text.children[index].getClientRects()[0] ?? this.text.getBoundingClientRect();
    const { offsetWidth: width, offsetHeight: height } = this.popover;
    const top = token.bottom + height + 8 < innerHeight ? token.bottom + 4 : token.top - height - 4;
    this.popover.style.left = `${Math.max(8, Math.min(token.left, innerWidth - width - 8))}px`;
    this.popover.style.top = `${Math.max(8, top)}px`;
    rows[0]?.focus({ preventScroll: true });
  }
}
