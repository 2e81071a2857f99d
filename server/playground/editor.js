// A textarea with colours and a marker at one source location.

import { createElement } from "./dom.js";

const MAX_HIGHLIGHT_LENGTH = 50_000;
const SYNTAX = {
  schema: /(?<name>"(?:[^"\\]|\\.)*"(?=\s*:))|(?<string>"(?:[^"\\]|\\.)*"?)|(?<number>-?\d[\d.eE+-]*|true|false|null)/g,
  grammar: /(?<name>^\s*[\w-]+(?=\s*::=))|(?<string>"(?:[^"\\]|\\.)*"?)|(?<number>\[(?:[^\]\\]|\\.)*\]?)|(?<comment>#.*)/g,
};

function highlightSyntax(line, syntax) {
  const parts = document.createDocumentFragment();
  let end = 0;
  for (const match of syntax ? line.matchAll(syntax) : []) {
    const kind = Object.keys(match.groups).find((name) => match.groups[name]);
    parts.append(line.slice(end, match.index), createElement("span", kind, match[0]));
    end = match.index + match[0].length;
  }
  parts.append(line.slice(end));
  return parts;
}

// The server counts characters, where JavaScript counts UTF-16 units.
function splitAt(line, column) {
  const characters = [...line];
  return [characters.slice(0, column - 1).join(""), characters[column - 1] ?? "", characters.slice(column).join("")];
}

export function renderSource(target, text, kind, position) {
  const syntax = text.length <= MAX_HIGHLIGHT_LENGTH && SYNTAX[kind];
  const lines = document.createDocumentFragment();
  text.split("\n").forEach((line, index) => {
    const [before, marked, after] = index + 1 === position?.line ? splitAt(line, position.column) : [];
    const parts = before === undefined ? [highlightSyntax(line, syntax)] : [before, createElement("mark", "", marked), after];
    lines.append(createElement("span", "line", ...parts));
  });
  target.replaceChildren(lines);
}

export class Editor {
  kind = null;
  #textarea;
  #copy = createElement("pre");

  constructor(textarea, onInput) {
    this.#textarea = textarea;
    this.#copy.ariaHidden = "true";
    Object.assign(textarea, { spellcheck: false, autocapitalize: "off" });
    textarea.before(this.#copy);
    textarea.addEventListener("input", () => {
      this.mark(null);
      onInput();
    });
  }

  get text() {
    return this.#textarea.value;
  }

  set text(text) {
    this.#textarea.value = text;
    this.mark(null);
  }

  mark(position) {
    renderSource(this.#copy, this.text, this.kind, position);
  }

  goTo({ line, column }) {
    const lines = this.text.split("\n").slice(0, line);
    const offset = [...lines.slice(0, -1), splitAt(lines.at(-1), column)[0]].join("\n").length;
    this.#textarea.focus();
    this.#textarea.setSelectionRange(offset, offset);
    this.#copy.querySelector("mark")?.scrollIntoView({ block: "nearest" });
  }
}
