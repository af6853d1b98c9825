// What every screen shares: building elements, calling the server, and the site's state.

export const $ = (id) => document.getElementById(id);

/** The site as GET page/state last described it. */
export const site = {};

/** Build an element. Strings among the children become text, so a name is never read as HTML. */
export function el(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children.filter(Boolean));
  return node;
}

/** Replace the children, and keep the keyboard's focus on the one at the same place. */
export function refill(parent, children) {
  const place = [...parent.children].indexOf(document.activeElement);
  parent.replaceChildren(...children);
  parent.children[place]?.focus({ preventScroll: true });
}

export const percent = (share) => `${Math.round(100 * share)}\u00a0%`;
export const count = (n, noun) => `${n.toLocaleString("en")} ${noun}${n === 1 ? "" : "s"}`;
export const when = (time) =>
  new Date(time).toLocaleString([], { dateStyle: "medium", timeStyle: "short" });

/** A bar for each [name, share], the largest first. */
export function bars(shares, most = 12) {
  const rows = shares.toSorted((a, b) => b[1] - a[1]).slice(0, most);
  const cells = ([name, value]) => [
    el("bdi", {}, name),
    el("progress", { value, ariaHidden: "true" }),
    el("span", {}, percent(value)),
  ];
  return el("div", { className: "bars" }, ...rows.flatMap(cells));
}

export function report(problem) {
  $("problem-text").textContent = problem?.message ?? "";
  $("problem").hidden = !problem;
}

/** Call the server. A failure throws an Error, whose `status` is 0 if nothing answered. */
export async function call(path, { json, ...options } = {}) {
  const token = sessionStorage.getItem("token");
  const headers = token ? { Authorization: `Bearer ${token}` } : {};
  if (json) {
    headers["Content-Type"] = "application/json";
    options.body = JSON.stringify(json);
  }
  const fail = (message, status) => Object.assign(new Error(message), { status });
  const response = await fetch(path, { ...options, headers }).catch(() => {
    throw fail("The server does not answer. Is it still running?", 0);
  });
  if (response.ok) {
    return response.headers.get("Content-Type") === "image/png" ? response.blob() : response.json();
  }
  if (response.status === 401) dispatchEvent(new Event("token-needed"));
  const { detail } = await response.json().catch(() => ({}));
  const fallback = `The server could not do that (error ${response.status}).`;
  throw fail(typeof detail === "string" ? detail : fallback, response.status);
}

/** Values that outlive a reload and a crash of the browser. Each site has its own. */
const unstored = new Map();
export const kept = {
  get(name, otherwise) {
    return JSON.parse(unstored.get(name) ?? localStorage.getItem(`${site.id}/${name}`)) ?? otherwise;
  },
  set(name, value) {
    try {
      localStorage.setItem(`${site.id}/${name}`, JSON.stringify(value));
      unstored.delete(name);
    } catch {
      unstored.set(name, JSON.stringify(value)); // The browser's storage is full.
    }
  },
};
