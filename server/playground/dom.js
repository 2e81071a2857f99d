// Everything reaches the page through these, as text nodes. Nothing is parsed as HTML.

export const byId = (id) => document.getElementById(id);

export function createElement(tag, className, ...children) {
  const node = document.createElement(tag);
  if (className) node.className = className;
  node.append(...children);
  return node;
}

export function createButton(label, onClick) {
  const node = createElement("button", "", label);
  node.type = "button";
  node.addEventListener("click", onClick);
  return node;
}

// `tone` is "good", "bad" or "".
export function showStatus(node, tone, ...children) {
  node.classList.toggle("good", tone === "good");
  node.classList.toggle("bad", tone === "bad");
  node.replaceChildren(...children);
}
