// Builds elements from values. A string only ever becomes a text node or an attribute's value.

const SVG = "http://www.w3.org/2000/svg";

export const byId = (id) => document.getElementById(id);

/** `el("td.number", {title: "why"}, ...children)`. The attributes are optional, and false, null or empty children are left out. */
export const el = (selector, ...parts) => build((tag) => document.createElement(tag), selector, parts);
export const svg = (selector, ...parts) => build((tag) => document.createElementNS(SVG, tag), selector, parts);

function build(create, selector, parts) {
  const [tag, ...classes] = selector.split(".");
  const element = create(tag);
  const attributes = parts[0]?.constructor === Object ? parts.shift() : {};
  for (const [name, value] of Object.entries(attributes)) {
    if (isPresent(value)) element.setAttribute(name, value);
  }
  element.classList.add(...classes);
  element.append(...parts.flat(Infinity).filter(isPresent));
  return element;
}

const isPresent = (value) => value !== false && value !== "" && value != null;

/** Gives `parent` these children. It changes only what differs, so that focus, selection and open details survive. */
export function show(parent, ...children) {
  reconcile(parent, el("div", children));
}

function reconcile(parent, wanted) {
  const nodes = [...wanted.childNodes];
  nodes.forEach((node, index) => {
    const old = parent.childNodes[index];
    if (!old) parent.append(node);
    else if (old.nodeName !== node.nodeName) old.replaceWith(node);
    else if (node.nodeType === Node.ELEMENT_NODE) update(old, node);
    else if (old.data !== node.data) old.data = node.data;
  });
  while (parent.childNodes.length > nodes.length) parent.lastChild.remove();
}

function update(old, wanted) {
  for (const name of old.getAttributeNames()) {
    if (name !== "open" && !wanted.hasAttribute(name)) old.removeAttribute(name);
  }
  for (const { name, value } of wanted.attributes) {
    if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  }
  reconcile(old, wanted);
}
