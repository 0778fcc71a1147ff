// DOM helpers. Strings only ever become text nodes, so a patient's name cannot inject markup.

export const getElement = (selector) => document.querySelector(selector);

/** Replace an element's children. Nested arrays are flattened, and falsy children other than 0 omitted. */
export function setChildren(element, ...children) {
  element.replaceChildren(...children.flat(3).filter((child) => child || child === 0));
  return element;
}

export const createElement = (tag, properties = {}, ...children) =>
  setChildren(Object.assign(document.createElement(tag), properties), ...children);

export function createSvgElement(tag, attributes, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  return setChildren(element, ...children);
}

export const createButton = (text, key, onclick) =>
  createElement("button", { type: "button", onclick }, text, key && [" ", createElement("kbd", {}, key)]);

export const createRow = (...children) => createElement("div", { className: "row" }, ...children);

/** Return a description list of the entries whose value is truthy. */
export function createDescriptionList(values) {
  const items = Object.entries(values).filter(([, value]) => value);
  const toElements = ([name, value]) => [createElement("dt", {}, name), createElement("dd", {}, value)];
  return createElement("dl", {}, items.map(toElements));
}

/** Show a message with the style `failure`, `success` or none. An empty `text` hides it. */
export function showMessage(element, text = "", style = "") {
  element.textContent = text;
  element.className = `message ${style}`;
}

export const formatCount = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;
