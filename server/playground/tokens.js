// The output, token by token, with what the grammar did at each.

import { byId, createElement } from "./dom.js";

const KINDS = ["free", "forced", "overruled"];
const HINT = "Point at a token, or focus the reply and use the arrow keys.";

const getTokenKind = (entry) => (entry.overruled != null ? "overruled" : entry.forced ? "forced" : "free");
const code = (text) => createElement("code", "", text.replaceAll("\n", "↵").replaceAll(" ", "␣"));

function describeToken(entry) {
  const probability = `${(100 * Math.exp(entry.logprob)).toFixed(1)}% likely among the allowed tokens.`;
  const overruledParts = entry.overruled == null ? [] : [" The model wanted ", code(entry.overruled), "."];
  return [code(entry.token), entry.forced ? " was forced by the grammar." : ` was ${probability}`, ...overruledParts];
}

export class TokenView {
  #output = byId("output");
  #detail = byId("token-detail");
  #entries = new WeakMap();
  #selected;
  #decoder;
  #counts;

  constructor() {
    this.#output.addEventListener("pointerover", (event) => this.#select(event.target));
    this.#output.addEventListener("keydown", (event) => this.#onKey(event));
    this.clear();
  }

  clear() {
    this.#selected = null;
    this.#decoder = new TextDecoder("utf-8", { ignoreBOM: true });
    this.#counts = Object.fromEntries(KINDS.map((kind) => [kind, 0]));
    for (const node of [this.#output, this.#detail, ...KINDS.map((kind) => byId(`count-${kind}`))]) {
      node.replaceChildren();
    }
  }

  // `entries` are logprobs. A character that spans several tokens shows with the last.
  add(entries) {
    const output = this.#output;
    const isAtEnd = output.scrollTop + output.clientHeight >= output.scrollHeight - 4;
    for (const entry of entries) {
      const kind = getTokenKind(entry);
      const text = this.#decoder.decode(Uint8Array.from(entry.bytes), { stream: true });
      const token = createElement("span", `token ${kind}`, text);
      this.#entries.set(token, entry);
      output.append(token);
      byId(`count-${kind}`).textContent = ++this.#counts[kind];
      if (!this.#selected) this.#detail.textContent = HINT;
    }
    if (isAtEnd) output.scrollTop = output.scrollHeight;
  }

  #select(token) {
    if (!this.#entries.has(token)) return;
    this.#selected?.classList.remove("selected");
    this.#selected = token;
    token.classList.add("selected");
    this.#detail.replaceChildren(...describeToken(this.#entries.get(token)));
  }

  #onKey(event) {
    const { firstElementChild: first, lastElementChild: last } = this.#output;
    const token = {
      ArrowRight: this.#selected ? this.#selected.nextElementSibling : first,
      ArrowLeft: this.#selected ? this.#selected.previousElementSibling : last,
      Home: first,
      End: last,
    }[event.key];
    if (!token) return;
    event.preventDefault();
    this.#select(token);
    token.scrollIntoView({ block: "nearest" });
  }
}
