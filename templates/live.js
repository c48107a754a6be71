// @ts-check
// Keeps the dashboard fresh. The server renders it; this fetches it again and applies what changed,
// so that scrolling, selected text and unfolded lists stay as they are.

const INTERVAL_MS = 2000;
const TIMEOUT_MS = 5000;

/** @returns {Promise<void>} */
async function refresh() {
  if (!document.hidden) {
    const page = await fetchPage().catch(() => null);
    document.documentElement.classList.toggle("disconnected", page === null);
    if (page !== null) {
      document.title = page.title;
      patchChildren(document.body, page.body);
    }
  }
  setTimeout(refresh, INTERVAL_MS);
}

/** @returns {Promise<Document | null>} */
async function fetchPage() {
  // A relative address would inherit any user and password in the page's own, which fetch refuses.
  const address = location.origin + location.pathname;
  const response = await fetch(address, { signal: AbortSignal.timeout(TIMEOUT_MS) });
  return response.ok ? new DOMParser().parseFromString(await response.text(), "text/html") : null;
}

/**
 * @param {Element} shown
 * @param {Element} fresh
 * @returns {void}
 */
function patchChildren(shown, fresh) {
  const wanted = [...fresh.childNodes];
  for (const [index, node] of wanted.entries()) {
    const here = shown.childNodes[index] ?? null;
    const twin = node instanceof Element && node.id ? document.getElementById(node.id) : here;
    if (twin !== null && twin.nodeName === node.nodeName) {
      if (twin !== here) shown.insertBefore(twin, here);
      patch(twin, node);
    } else {
      shown.insertBefore(node, here);
    }
  }
  while (shown.childNodes.length > wanted.length) shown.lastChild?.remove();
}

/**
 * @param {Node} shown
 * @param {Node} fresh
 * @returns {void}
 */
function patch(shown, fresh) {
  if (shown instanceof Element && fresh instanceof Element) {
    for (const name of shown.getAttributeNames()) {
      if (name !== "open" && !fresh.hasAttribute(name)) shown.removeAttribute(name);
    }
    for (const { name, value } of fresh.attributes) {
      if (shown.getAttribute(name) !== value) shown.setAttribute(name, value);
    }
    patchChildren(shown, fresh);
  } else if (shown.nodeValue !== fresh.nodeValue) {
    shown.nodeValue = fresh.nodeValue;
  }
}

setTimeout(refresh, INTERVAL_MS);
