// Updates a DOM tree in place. Nodes that stay keep their scroll position, focus and input.

/**
 * Returns the identity of `node` among its siblings, or an empty string.
 * @param {Node} node
 */
function getKey(node) {
  if (!(node instanceof Element)) return "";
  const key = node.getAttribute("id") ?? node.getAttribute("data-key");
  return key === null ? "" : `${node.nodeName} ${key}`;
}

/**
 * Makes `current` equal to `next`, whose children it may take. The user's edits of form controls,
 * the state of each `details`, and the content of `data-keep` elements stay.
 * @param {Node} current
 * @param {Node} next
 */
export function morphNode(current, next) {
  if (current.isEqualNode(next)) return;
  if (!(current instanceof Element && next instanceof Element)) {
    current.nodeValue = next.nodeValue;
    return;
  }
  if (current.hasAttribute("data-keep")) return;
  for (const name of new Set([...current.getAttributeNames(), ...next.getAttributeNames()])) {
    const value = next.getAttribute(name);
    if (name === "open" || value === current.getAttribute(name)) continue;
    if (value === null) current.removeAttribute(name);
    else current.setAttribute(name, value);
  }
  morphChildren(current, next);
}

/**
 * @param {Element} current
 * @param {Element} next
 */
export function morphChildren(current, next) {
  const nextKeys = new Set([...next.children].map(getKey));
  /** @type {Map<string, Element>} */
  const keyedChildren = new Map();
  for (const child of [...current.children]) {
    const key = getKey(child);
    if (key && nextKeys.has(key) && !keyedChildren.has(key)) keyedChildren.set(key, child);
    else if (key) child.remove();
  }
  /** @type {ChildNode | null} */
  let cursor = current.firstChild;
  const removeCursor = () => {
    const removed = cursor;
    cursor = cursor?.nextSibling ?? null;
    removed?.remove();
  };
  for (const child of [...next.childNodes]) {
    const key = getKey(child);
    /** @type {ChildNode | undefined} */
    let match = keyedChildren.get(key);
    keyedChildren.delete(key);
    // Moving an element resets its scroll position, so the nodes before it are removed instead.
    while (match && cursor && !getKey(cursor)) removeCursor();
    if (!key && cursor?.nodeName === child.nodeName && !getKey(cursor)) match = cursor;
    if (match && match === cursor) cursor = match.nextSibling;
    else current.insertBefore(match ?? child, cursor);
    if (match) morphNode(match, child);
  }
  while (cursor) removeCursor();
}
