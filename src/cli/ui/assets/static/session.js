// A page stores the session's base path, and the sign-in page redirects to the same URL below it.
// Unlike a cookie, `localStorage` belongs to one port.

const BASE_PATH_STORAGE_KEY = "basePath";
const BASE_PATH_PATTERN = /^\/[0-9a-f]{24}(?=\/|$)/;

const currentBasePath = document.currentScript?.dataset.basePath;
const storedBasePath = localStorage.getItem(BASE_PATH_STORAGE_KEY);
if (currentBasePath !== undefined) {
  localStorage.setItem(BASE_PATH_STORAGE_KEY, currentBasePath);
} else if (storedBasePath && !location.pathname.startsWith(`${storedBasePath}/`)) {
  const url = new URL(location.href);
  url.pathname = storedBasePath + (url.pathname.replace(BASE_PATH_PATTERN, "") || "/");
  url.searchParams.delete("token");
  location.replace(url);
}
