// Start the page, and move between its screens.

import { $, call, report, site } from "./common.js";
import * as drift from "./drift.js";
import * as label from "./label.js";
import * as model from "./model.js";
import { changes, flush, unsent } from "./outbox.js";
import * as tryOut from "./try.js";

const SCREENS = { label, model, try: tryOut, drift };
const KEYS = { l: "label", m: "model", t: "try", d: "drift" };
const DRIFT_EVERY_MS = 5000;
let screen;

/** Fetch the site's state, and lay over it the labels that the server may not have had yet. */
async function load() {
  const before = site.id ? unsent() : [];
  const known = changes.length;
  const state = await call("page/state");
  if (site.id && site.id !== state.id) return location.reload();
  Object.assign(site, state);
  for (const change of [...before, ...changes.slice(known), ...unsent()]) {
    const entry = site.entries.find((other) => other.id === change.id);
    if (entry) entry.label = change.label;
  }
  flush();
  document.title = `${site.name} · scope-flwr`;
  $("site-name").textContent = site.name;
  $("model-badge").hidden = !site.has_new_labels && !unsent().length;
  $("sign-in").hidden = true;
  document.querySelector("nav").hidden = false;
}

function display(name) {
  const isAvailable = site.is_site || name === "try" || name === "drift";
  screen = isAvailable ? name : undefined;
  $("no-site").hidden = isAvailable || !name;
  for (const other of Object.keys(SCREENS)) $(`screen-${other}`).hidden = other !== screen;
  for (const link of document.querySelectorAll("nav a")) {
    link.ariaCurrent = link.hash === `#${name}` ? "page" : null;
  }
  return SCREENS[screen]?.show();
}

function route() {
  const name = location.hash.slice(1);
  return display(Object.hasOwn(SCREENS, name) ? name : site.entries.length ? "label" : "try");
}

async function refresh() {
  try {
    if (site.id) await flush();
    await load();
    await route();
  } catch (error) {
    if (error.status !== 401) report(error);
  }
}

addEventListener("stale", refresh);
// Someone may have labelled on another device meanwhile.
addEventListener("visibilitychange", () => document.hidden || refresh());
addEventListener("hashchange", async () => {
  if (!site.id || !$("sign-in").hidden) return;
  report(null);
  document.activeElement.blur();
  await Promise.resolve(route()).catch(report);
  if (screen === "model") refresh();
});
addEventListener("token-needed", () => {
  if (!$("sign-in").hidden) return;
  display(undefined);
  $("sign-in").hidden = false;
  $("token").focus();
});
addEventListener("keydown", (event) => {
  if (event.altKey || event.target.matches("input") || !site.id) return;
  let action = screen === "label" && label.actionOf(event);
  const wanted = !event.ctrlKey && !event.metaKey && KEYS[event.key.toLowerCase()];
  if (wanted) action = () => (location.hash = wanted);
  if (action) {
    event.preventDefault();
    action();
  }
});

$("problem-close").onclick = () => report(null);
$("sign-in").onsubmit = async (event) => {
  event.preventDefault();
  sessionStorage.setItem("token", $("token").value.trim());
  report(null);
  await refresh();
  if ($("sign-in").hidden) $("token").value = "";
  else if ($("problem").hidden) report(new Error("That is not this server's token."));
};

const watchDrift = () => site.id && $("sign-in").hidden && drift.show().catch(() => {});
setInterval(watchDrift, DRIFT_EVERY_MS);
refresh().then(watchDrift);
