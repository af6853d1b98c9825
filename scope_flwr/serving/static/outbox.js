// Labels on their way to the server. Each stays in the browser's storage until the server has it.

import { $, call, count, kept, report, site } from "./common.js";

const RETRY_MS = 2000;
let sending = null;
let retry;

export const unsent = () => kept.get("outbox", []);

/** Every change since the page was opened, sent or not. */
export const changes = [];

export function send(entry, label) {
  changes.push({ id: entry.id, label, key: Math.random() });
  kept.set("outbox", [...unsent(), changes.at(-1)]);
  flush();
}

/** Send what waits, in order. The promise says whether nothing is left. */
export function flush() {
  sending ??= sendAll().finally(() => (sending = null));
  return sending;
}

async function sendAll() {
  clearTimeout(retry);
  let wasRefused = false;
  for (let next; (next = unsent()[0]); ) {
    if (!$("saved").className) $("saved").textContent = "Saving…";
    try {
      const json = { label: next.label, site: site.id };
      await call(`page/entries/${next.id}/label`, { method: "PUT", json });
    } catch (error) {
      if (![404, 422].includes(error.status)) {
        $("saved").className = "warn";
        $("saved").textContent =
          `${count(unsent().length, "label")} kept in this browser until the server takes them`;
        if (error.status) report(error);
        retry = setTimeout(flush, RETRY_MS);
        return false;
      }
      report(new Error(`The label “${next.label}” was not saved. ${error.message}`));
      wasRefused = true;
    }
    kept.set("outbox", unsent().filter((change) => change.key !== next.key));
  }
  $("saved").className = "";
  $("saved").textContent = site.entries.some((entry) => entry.label) ? "All labels saved" : "";
  if (wasRefused) dispatchEvent(new Event("stale"));
  return true;
}
