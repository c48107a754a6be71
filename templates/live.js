// @ts-check
// Keeps the dashboard current. The server renders it; this script fetches it again and applies what
// changed. Text that is selected never changes, a row that is in use keeps its place, and what is
// on the screen stays where it is.

const INTERVAL_MS = 2000;
/** A hidden tab still shows its title. */
const HIDDEN_INTERVAL_MS = 10000;
const TYPING_PAUSE_MS = 150;
const TIMEOUT_MS = 5000;

/** The reader sets these, so the server's page never has them. */
const READERS_ATTRIBUTES = ["open", "data-copied"];

const FAILURE_TITLES = { lost: "Disconnected", denied: "Not signed in" };

let timer = 0;
/** Counts the scheduled refreshes, so that a response to an earlier filter is ignored. */
let round = 0;
/** The filter that the page shows. */
let shownQuery = location.search;

/**
 * @param {number} delay
 * @returns {void}
 */
function schedule(delay) {
  clearTimeout(timer);
  round += 1;
  timer = setTimeout(refresh, delay);
}

/** @returns {Promise<void>} */
async function refresh() {
  const [started, query] = [round, location.search];
  const page = await fetchPage(query).catch(() => /** @type {const} */ ("lost"));
  if (started !== round) return;
  schedule(document.hidden ? HIDDEN_INTERVAL_MS : INTERVAL_MS);
  if (typeof page === "string") {
    document.documentElement.dataset.failure = page;
    document.title = `${FAILURE_TITLES[page]} · respguard`;
  } else {
    delete document.documentElement.dataset.failure;
    document.title = page.title;
    if (query !== shownQuery || processOf(page) !== processOf(document)) releaseRows();
    shownQuery = query;
    holdingStill(() => patchChildren(document.body, page.body));
  }
}

/**
 * @param {string} query
 * @returns {Promise<Document | keyof typeof FAILURE_TITLES>}
 */
async function fetchPage(query) {
  // A relative address would inherit any user and password in the page's own, which fetch refuses.
  const response = await fetch(location.origin + location.pathname + query, {
    headers: { "X-Requested-With": "fetch" },
    signal: AbortSignal.timeout(TIMEOUT_MS),
  });
  if (response.status === 401 || response.status === 403) return "denied";
  return response.ok ? new DOMParser().parseFromString(await response.text(), "text/html") : "lost";
}

/**
 * @param {Document} page
 * @returns {string | undefined} It changes when respguard restarts.
 */
function processOf(page) {
  return page.getElementById("state")?.dataset.process;
}

/**
 * Keeps the card in the middle of the screen in its place. The browser's own scroll anchoring
 * would follow a row to its new rank.
 * @param {() => void} change
 * @returns {void}
 */
function holdingStill(change) {
  const cards = [...document.querySelectorAll(".finding, .padded")].map((card) => ({
    card,
    box: card.getBoundingClientRect(),
  }));
  const visible = cards.filter(({ box }) => box.bottom > 0 && box.top < innerHeight);
  const middle = innerHeight / 2;
  const anchor = visible.find(({ box }) => box.top <= middle && box.bottom >= middle) ?? visible[0];
  const isScrolled = scrollY > 0;
  document.documentElement.style.overflowAnchor = "none";
  change();
  if (isScrolled && anchor?.card.isConnected) {
    scrollBy(0, anchor.card.getBoundingClientRect().top - anchor.box.top);
  }
}

/**
 * Lets a new filter or a restart remove rows that are open, selected or focused.
 * @returns {void}
 */
function releaseRows() {
  const focused = document.activeElement;
  if (focused instanceof HTMLElement && focused.closest("#filter") === null) focused.blur();
  if (getSelection()?.isCollapsed === false && focused?.id !== "search") {
    getSelection()?.removeAllRanges();
  }
  for (const open of document.querySelectorAll("details[open]")) open.removeAttribute("open");
}

/**
 * @param {Node} node
 * @returns {boolean}
 */
function isSelected(node) {
  const selection = getSelection();
  return selection !== null && !selection.isCollapsed && selection.containsNode(node, true);
}

/**
 * Moving or removing such a node would lose the selection, the focus or what the reader opened.
 * @param {Node} node
 * @returns {boolean}
 */
function isInUse(node) {
  const isOpen = node instanceof Element && node.matches("[open], :has([open])");
  return isOpen || isSelected(node) || node.contains(document.activeElement);
}

/**
 * Names each child by its id, or else by its tag and its position among such children.
 * @param {Node} parent
 * @returns {Map<string, ChildNode>}
 */
function keyedChildren(parent) {
  /** @type {Map<string, number>} */
  const counts = new Map();
  const children = new Map();
  for (const child of parent.childNodes) {
    const name = child.nodeName + (child instanceof Element ? `#${child.id}` : "");
    counts.set(name, (counts.get(name) ?? 0) + 1);
    children.set(`${name} ${counts.get(name)}`, child);
  }
  return children;
}

/**
 * @param {Element} shown
 * @param {Element} fresh
 * @returns {void}
 */
function patchChildren(shown, fresh) {
  const [present, wanted] = [keyedChildren(shown), keyedChildren(fresh)];
  const keepsOrder = isInUse(shown) && [...present.values()].some(isInUse);
  for (const [key, child] of present) {
    if (!wanted.has(key) && !(keepsOrder && isInUse(child))) child.remove();
  }
  /** @type {ChildNode | null} */
  let previous = null;
  for (const [key, node] of wanted) {
    const known = present.get(key);
    /** @type {ChildNode | null} */
    const next = previous === null ? shown.firstChild : previous.nextSibling;
    if (known !== undefined) {
      if (known !== next && !keepsOrder) shown.insertBefore(known, next);
      patch(known, node);
    } else if (!keepsOrder) {
      shown.insertBefore(node, next);
    } else if (!insertOutsideSelection(shown, node, shown.matches("ul, ol, tbody") ? null : next)) {
      continue;
    }
    previous = known ?? node;
  }
}

/**
 * @param {Element} parent
 * @param {ChildNode} node
 * @param {ChildNode | null} next
 * @returns {boolean} False if the node has to wait, because it would become part of the selection.
 */
function insertOutsideSelection(parent, node, next) {
  parent.insertBefore(node, next);
  if (isSelected(node)) node.remove();
  return node.isConnected;
}

/**
 * @param {Node} shown
 * @param {Node} fresh
 * @returns {void}
 */
function patch(shown, fresh) {
  if (!(shown instanceof Element && fresh instanceof Element)) {
    if (shown.nodeValue !== fresh.nodeValue && !isSelected(shown))
      shown.nodeValue = fresh.nodeValue;
    return;
  }
  const isBeingEdited = shown === document.activeElement && shown.matches("input, select");
  if (isBeingEdited || (shown.matches("li, tr") && isSelected(shown))) return;
  for (const name of shown.getAttributeNames()) {
    if (!READERS_ATTRIBUTES.includes(name) && !fresh.hasAttribute(name))
      shown.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) {
    if (shown.getAttribute(name) !== value) shown.setAttribute(name, value);
  }
  const chosen = fresh instanceof HTMLSelectElement ? fresh.value : "";
  patchChildren(shown, fresh);
  if (shown instanceof HTMLSelectElement) shown.value = chosen;
}

/**
 * Puts the form's filter into the address, and shows its result.
 * @param {Event} event
 * @returns {void}
 */
function applyFilter(event) {
  const form = document.getElementById("filter");
  if (!(form instanceof HTMLFormElement)) return;
  event.preventDefault();
  const address = new URL(document.URL);
  address.search = "";
  for (const [name, value] of new FormData(form)) {
    if (value !== "") address.searchParams.set(name, String(value));
  }
  history.replaceState(null, "", address);
  schedule(TYPING_PAUSE_MS);
}

/**
 * Copies the block of configuration beside a button. `navigator.clipboard` would need HTTPS.
 * @param {Event} event
 * @returns {void}
 */
function copySnippet({ target }) {
  if (!(target instanceof HTMLButtonElement) || target.previousElementSibling === null) return;
  getSelection()?.selectAllChildren(target.previousElementSibling);
  if (!document.execCommand("copy")) return;
  getSelection()?.removeAllRanges();
  target.dataset.copied = "";
  setTimeout(() => delete target.dataset.copied, INTERVAL_MS);
}

document.addEventListener("click", copySnippet);
document.addEventListener("input", applyFilter);
document.addEventListener("submit", applyFilter);
document.addEventListener("visibilitychange", () => schedule(0));
schedule(INTERVAL_MS);
