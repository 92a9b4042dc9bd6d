// Changing a page in place, so that what the reader has open, focused, selected or in view stays as it is.
const KEYED = "[id], [data-key]";

const keyOf = (node) => node.id || node.dataset?.key || "";
const hasFocus = (node) => node.contains(document.activeElement);

export const parse = async (response) => new DOMParser().parseFromString(await response.text(), "text/html");

export function update(old, fresh) {
  const anchors = inUse().map((element) => [element, element.getBoundingClientRect().top]);
  morph(old, fresh);
  const [anchor, top] = anchors.find(([element]) => element.isConnected) ?? [];
  if (anchor) scrollBy(0, anchor.getBoundingClientRect().top - top);
}

// What must not move on the screen, the most important first. A reader at the very top sees what is new there.
function inUse() {
  const isInView = (element) => {
    const { top, bottom } = element.getBoundingClientRect();
    return bottom > 0 && top < innerHeight;
  };
  const all = (selector) => [...document.querySelectorAll(`main :is(${selector})`)].filter(isInView);
  const topmost = scrollY ? all(KEYED).filter((element) => !element.querySelector(KEYED)) : [];
  return [...all("[data-key]:hover"), ...all("[data-key]:focus-within"), ...all("details[open]"), ...topmost];
}

function morph(old, fresh) {
  if (old.nodeType !== Node.ELEMENT_NODE) {
    if (old.data !== fresh.data) old.data = fresh.data;
    return;
  }
  if (old.isEqualNode(fresh)) return;
  for (const name of new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()])) {
    if (name === "open" || old.getAttribute(name) === fresh.getAttribute(name)) continue;
    if (fresh.hasAttribute(name)) old.setAttribute(name, fresh.getAttribute(name));
    else old.removeAttribute(name);
  }
  morphChildren(old, fresh);
}

// A child with a key is matched by it, and any other with the next of its kind.
function morphChildren(old, fresh) {
  const kindOf = (node) => `${node.nodeName} ${keyOf(node)}`;
  const unmatched = new Map();
  for (const node of old.childNodes) {
    if (!unmatched.has(kindOf(node))) unmatched.set(kindOf(node), []);
    unmatched.get(kindOf(node)).push(node);
  }
  const wanted = [...fresh.childNodes].map((node) => {
    const match = unmatched.get(kindOf(node))?.shift();
    if (match) morph(match, node);
    return match ?? node;
  });
  for (const node of [...unmatched.values()].flat()) {
    if (keyOf(node) && hasFocus(node)) node.toggleAttribute("data-gone", true);
    else node.remove();
  }
  // Moving an element would take its focus away, so the others move around that one.
  let next = old.firstChild;
  for (const node of wanted) {
    if (node === next || hasFocus(node)) next = node.nextSibling;
    else old.insertBefore(node, next);
    if (next?.hasAttribute?.("data-gone")) next = next.nextSibling;
  }
}
