// Keeps the server-rendered page current, and handles filters, confirmations and the policy editor.

import { morphChildren } from "./morph.js";

const FILTER_DELAY_MS = 120;
const PREVIEW_DELAY_MS = 400;
const TOAST_DURATION_MS = 6000;
const THEME_STORAGE_KEY = "theme";

/** @type {EventSource | undefined} */
let pageStream;
let filterTimer = 0;
let previewTimer = 0;
let toastTimer = 0;
let isPreviewRunning = false;
let isPreviewOutdated = false;
/** The fields as they were when the dialog opened, which an update of the page does not change. */
let confirmedFields = new URLSearchParams();

/** @param {string} id */
function getElement(id) {
  const element = document.getElementById(id);
  if (!element) throw new Error(`the page has no element #${id}`);
  return element;
}

/** @param {string} html */
function parseHtml(html) {
  return new DOMParser().parseFromString(html, "text/html");
}

/** @param {HTMLFormElement} form */
function readFields(form) {
  const entries = [...new FormData(form)].map(([name, value]) => [name, String(value)]);
  return new URLSearchParams(entries.filter(([name, value]) => value || name === "namespace"));
}

/**
 * Subscribes to the versions of the page at the current URL.
 * @param {() => void} [onFirstVersion]
 */
function openPageStream(onFirstVersion) {
  pageStream?.close();
  pageStream = new EventSource(location.pathname + location.search);
  pageStream.addEventListener("message", (event) => {
    const next = parseHtml(JSON.parse(event.data));
    const nextPage = next.getElementById("page");
    // An error page would discard the edit of a policy that was deleted or cannot be read.
    const error = next.getElementById("error");
    if (error && isPolicyEdited()) document.getElementById("summary")?.replaceChildren(error);
    else if (nextPage) morphChildren(getElement("page"), nextPage);
    document.title = next.title;
    getElement("page").removeAttribute("aria-busy");
    getElement("offline").hidden = true;
    onFirstVersion?.();
    onFirstVersion = undefined;
    if (isPolicyEdited()) schedulePreview();
  });
  pageStream.addEventListener("error", () => {
    getElement("offline").hidden = false;
  });
}

/** Shows the current URL after a link or the history has changed its parameters. */
function showCurrentUrl() {
  getElement("page").setAttribute("aria-busy", "true");
  openPageStream(() => {
    for (const form of document.forms) if (form.hasAttribute("data-filter")) form.reset();
    if (location.hash) document.getElementById(location.hash.slice(1))?.scrollIntoView({ block: "nearest" });
  });
}

/** @param {HTMLFormElement} form */
function applyFilters(form) {
  const search = readFields(form).toString();
  history.replaceState(null, "", location.pathname + (search && `?${search}`));
  getElement("page").setAttribute("aria-busy", "true");
  openPageStream();
}

/**
 * Posts `fields` to the current page, and returns the response. Throws the server's error.
 * @param {URLSearchParams} fields
 */
async function postFields(fields) {
  const response = await fetch(location.pathname, { method: "POST", body: fields }).catch(() => {
    throw new Error("cannot reach pennant ui");
  });
  const text = await response.text();
  if (!response.ok) throw new Error(text);
  return text;
}

/** @param {unknown} error */
function formatError(error) {
  return error instanceof Error ? error.message : String(error);
}

/** @param {HTMLFormElement} form */
function openConfirmation(form) {
  confirmedFields = readFields(form);
  getElement("confirm-title").textContent = form.querySelector("button")?.textContent ?? "";
  getElement("confirm-question").textContent = form.dataset.confirm ?? "";
  getElement("confirm-error").hidden = true;
  getDialog().showModal();
}

function getDialog() {
  return /** @type {HTMLDialogElement} */ (getElement("confirm"));
}

async function runConfirmedAction() {
  const button = getElement("confirm-button");
  button.toggleAttribute("disabled", true);
  try {
    getElement("toast").textContent = await postFields(confirmedFields);
    clearTimeout(toastTimer);
    toastTimer = setTimeout(() => getElement("toast").replaceChildren(), TOAST_DURATION_MS);
    getDialog().close();
  } catch (error) {
    getElement("confirm-error").textContent = formatError(error);
    getElement("confirm-error").hidden = false;
    if (!getDialog().open) getDialog().showModal();
  } finally {
    button.toggleAttribute("disabled", false);
  }
}

function isPolicyEdited() {
  const editor = document.getElementById("yaml");
  return editor instanceof HTMLTextAreaElement && editor.value !== editor.defaultValue;
}

function schedulePreview(delayMs = PREVIEW_DELAY_MS) {
  clearTimeout(previewTimer);
  previewTimer = setTimeout(updatePreview, delayMs);
}

/** Runs one preview at a time, since a large fleet takes seconds. */
async function updatePreview() {
  const form = document.getElementById("editor");
  isPreviewOutdated = isPreviewRunning;
  if (isPreviewRunning || !(form instanceof HTMLFormElement)) return;
  const preview = getElement("preview");
  isPreviewRunning = true;
  preview.setAttribute("aria-busy", "true");
  try {
    morphChildren(preview, parseHtml(await postFields(readFields(form))).body);
  } catch (error) {
    const notice = document.createElement("p");
    notice.className = "notice bad";
    notice.textContent = formatError(error);
    preview.replaceChildren(notice);
  }
  isPreviewRunning = false;
  preview.removeAttribute("aria-busy");
  if (isPreviewOutdated) schedulePreview(0);
}

function switchTheme() {
  const systemTheme = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  const theme = (document.documentElement.dataset.theme ?? systemTheme) === "dark" ? "light" : "dark";
  document.documentElement.dataset.theme = theme;
  localStorage.setItem(THEME_STORAGE_KEY, theme);
}

document.addEventListener("click", (event) => {
  if (!(event.target instanceof Element)) return;
  if (event.target.id === "theme") switchTheme();
  if (event.target.id === "confirm-button") void runConfirmedAction();
  const link = event.target.closest("main a[href]");
  const hasModifier = event.ctrlKey || event.metaKey || event.shiftKey || event.altKey;
  if (link instanceof HTMLAnchorElement && !hasModifier && link.pathname === location.pathname) {
    event.preventDefault();
    history.pushState(null, "", link.href);
    showCurrentUrl();
  }
});

document.addEventListener("input", (event) => {
  const form = event.target instanceof Element ? event.target.closest("form") : null;
  if (form?.hasAttribute("data-filter")) {
    clearTimeout(filterTimer);
    filterTimer = setTimeout(() => applyFilters(form), FILTER_DELAY_MS);
  } else if (form?.id === "editor") {
    schedulePreview();
  }
});

document.addEventListener("reset", (event) => {
  if (event.target instanceof Element && event.target.id === "editor") schedulePreview(0);
});

document.addEventListener("submit", (event) => {
  const form = event.target;
  if (!(form instanceof HTMLFormElement)) return;
  if (form.hasAttribute("data-filter")) applyFilters(form);
  else if (form.hasAttribute("data-confirm")) openConfirmation(form);
  else if (form.id === "editor") schedulePreview(0);
  else return;
  event.preventDefault();
});

document.addEventListener("keydown", (event) => {
  const search = document.getElementById("search");
  const isTyping = event.target instanceof Element && event.target.matches("input, textarea, select");
  if (event.key === "/" && search && !isTyping) {
    event.preventDefault();
    search.focus();
  }
});

// A browser allows six connections to a host, so a hidden tab releases its stream.
document.addEventListener("visibilitychange", () => (document.hidden ? pageStream?.close() : openPageStream()));
window.addEventListener("popstate", showCurrentUrl);

const storedTheme = localStorage.getItem(THEME_STORAGE_KEY);
if (storedTheme) document.documentElement.dataset.theme = storedTheme;
if (!document.hidden) openPageStream();
