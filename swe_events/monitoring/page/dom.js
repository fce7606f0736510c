// Every node is made here, and a string only ever becomes a text node.

export function el(tag, attributes = {}, ...children) {
  const node = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") node.addEventListener(name, value);
    else if (isShown(value)) node.setAttribute(name, value);
  }
  return fill(node, ...children);
}

export function fill(node, ...children) {
  const all = document.createDocumentFragment();
  for (const child of children.flat(Infinity).filter(isShown)) all.append(child);
  node.replaceChildren(all);
  return node;
}

// Replacing a node that has not changed would lose the reader's selection and scroll position.
export function update(node, ...children) {
  const fresh = [...el("div", {}, children).childNodes];
  if (fresh.length !== node.childNodes.length) return void fill(node, fresh);
  fresh.forEach((child, index) => child.isEqualNode(node.childNodes[index]) || node.childNodes[index].replaceWith(child));
}

export const quiet = (...children) => el("span", { class: "quiet" }, children);
export const row = (...children) => el("div", { class: "row" }, children);

export function facts(pairs) {
  return el("dl", {}, pairs.map(([name, value]) => [el("dt", {}, name), el("dd", {}, value)]));
}

function isShown(value) {
  return value !== null && value !== undefined && value !== false;
}
