// Building elements and bringing them up to date. A string only ever becomes a text node.

const TYPING_MS = 300;

/** `children` may be nested, and may hold null or false. An attribute that is null or false is left out. */
export function h(tag, attributes = {}, ...children) {
  const element = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") element.addEventListener(name, value);
    else if (value != null && value !== false) set(element, name, value);
  }
  element.append(...present(children));
  return element;
}

function set(element, name, value) {
  // The page's policy forbids the style attribute, but not the style object.
  if (name === "style") element.style.cssText = value;
  else element.setAttribute(name, value === true ? "" : value);
}

function present(children) {
  const kept = children.flat(Infinity).filter((child) => child != null && child !== false && child !== "");
  return kept.map((child) => (child instanceof Node ? child : document.createTextNode(child)));
}

/**
 * Gives `parent` these children, changing only what differs, so that focus, selection and scrolling survive.
 * Listeners are not carried over: put them on `parent`.
 */
export function patch(parent, ...children) {
  const wanted = present(children);
  const had = [...parent.childNodes];
  had.slice(wanted.length).forEach((node) => node.remove());
  wanted.forEach((node, place) => {
    const old = had[place];
    if (!old) parent.append(node);
    else if (old.nodeName !== node.nodeName) old.replaceWith(node);
    else if (!old.isEqualNode(node)) update(old, node);
  });
}

function update(old, node) {
  if (node instanceof Text) {
    old.data = node.data;
    return;
  }
  old.getAttributeNames().forEach((name) => node.hasAttribute(name) || old.removeAttribute(name));
  for (const { name, value } of node.attributes) {
    if (old.getAttribute(name) !== value) set(old, name, value);
  }
  patch(old, [...node.childNodes]);
}

/** A column is `[heading, cell, className]`, where `cell` makes the content from a row. */
export function table(columns, rows) {
  const head = columns.map(([heading, , kind]) => h("th", { scope: "col", class: kind }, heading));
  const cells = (row) => columns.map(([, cell, kind]) => h("td", { class: kind }, cell(row)));
  const body = rows.map((row) => h("tr", {}, cells(row)));
  return h("div", { class: "wide" }, h("table", {}, h("thead", {}, h("tr", {}, head)), h("tbody", {}, body)));
}

/** Pairs of a term and its value. Those with no value are left out. */
export function facts(pairs) {
  const known = pairs.filter(([, value]) => value != null && value !== false && value !== "");
  return h("dl", {}, known.map(([term, value]) => [h("dt", {}, term), h("dd", {}, value)]));
}

/** Buttons of which one is pressed. Each choice is `[value, content]`, and a click's target has the value. */
export function choices(all, chosen) {
  return all.map(([value, content]) =>
    h("button", { type: "button", value, "aria-pressed": String(value === chosen) }, content));
}

/** A box that calls `search` with its text once the typing pauses. */
export function searchBox(attributes, search) {
  let typing;
  const input = () => {
    clearTimeout(typing);
    typing = setTimeout(() => search(box.value), TYPING_MS);
  };
  const box = h("input", { type: "search", maxlength: 256, "aria-label": attributes.placeholder, ...attributes, input });
  return box;
}

/** A listener for clicks on any button inside an element. */
export function onButton(act) {
  return (event) => {
    const button = event.target.closest("button");
    if (button) act(button.value);
  };
}
