// The screen on which the model is updated, its check is read, and an earlier version is chosen.

import { $, call, count, el, percent, report, site, when } from "./common.js";
import { CANT_TELL, openStage } from "./label.js";
import { flush } from "./outbox.js";

let isBusy = false;

export function show() {
  const labelled = site.entries.filter((entry) => entry.label && entry.label !== CANT_TELL);
  const checking = labelled.filter((entry) => entry.purpose === "check").length;
  $("update-form").hidden = !site.entries.length;
  $("label-counts").textContent =
    `You have ${count(labelled.length - checking, "label")} to teach it, and ${checking} to check it.` +
    (site.has_new_labels ? " They differ from those that the version in use was made with." : "");
  const stated = site.check?.unsure?.accuracy;
  if (!$("accuracy").dataset.edited) $("accuracy").value = stated ? +(100 * stated).toFixed(2) : "";
  $("check").replaceChildren(...(site.check ? checkOf(site.check) : unchecked()));
  $("versions").replaceChildren(...site.versions.toSorted((a, b) => b.number - a.number).map(versionRow));
}

function unchecked() {
  const link = el("a", { href: "#label", onclick: () => openStage("check") }, "Label the checking sample");
  return [
    el("p", { className: "note warn" }, "This version has not been checked here."),
    site.entries.length
      ? el("p", {}, link, ", then update the model. Those images measure it, and never teach it.")
      : el("p", {}, "Masks are checked with `scope-flwr evaluate`, on images that you have outlined."),
  ];
}

function checkOf(check) {
  const isAccuracy = "accuracy" in check.after;
  const [key, name] = isAccuracy ? ["accuracy", "Accuracy"] : ["auroc", "AUROC"];
  const number = isAccuracy ? percent : (value) => value.toFixed(2);
  const score = (title, figure) =>
    el(
      "div",
      {},
      title,
      el("span", { className: "big" }, figure.value === null ? "–" : number(figure.value)),
      figure.interval && el("span", { className: "quiet" }, `Likely ${figure.interval.map(number).join(" to ")}`),
    );
  return [
    el("p", { className: "quiet" }, `Measured on ${count(check.images, "random image")} that did not teach it.`),
    el(
      "div",
      { className: "scores" },
      score(`${name} as received`, check.before[key]),
      score(`${name} now`, check.after[key]),
    ),
    ...check.sentences.slice(1).map((sentence) => el("p", {}, sentence)), // The first gives the scores.
    el("h3", {}, "How many of each kind does it find?"),
    classTable(check),
    el("p", { className: "quiet" }, "Each range is a 95 % interval. Few images give a wide one."),
  ];
}

function classTable({ before, after }) {
  const cell = (figure) =>
    figure?.interval
      ? el("td", {}, percent(figure.value), el("div", { className: "quiet" }, figure.interval.map(percent).join(" to ")))
      : el("td", {}, "–");
  const row = ([name, now]) =>
    el(
      "tr",
      {},
      el("th", { scope: "row" }, el("bdi", {}, name)),
      el("td", {}, String(now.count)),
      cell(before.classes[name]?.sensitivity),
      cell(now.sensitivity),
    );
  const titles = ["Class", "Images", "As received", "Now"].map((title) => el("th", { scope: "col" }, title));
  return el("table", {}, el("thead", {}, el("tr", {}, ...titles)), el("tbody", {}, ...Object.entries(after.classes).map(row)));
}

function versionRow({ number, made, taught, checked, is_current: isCurrent }) {
  const inUse = site.versions.find((version) => version.is_current).number;
  const action = `${number < inUse ? "Go back to" : "Use"} version ${number}`;
  const onclick = () => change(`page/versions/${number}/use`, undefined, "Changing the version…");
  return el(
    "li",
    { className: "row" },
    el(
      "div",
      {},
      el("b", {}, `Version ${number}`),
      el("div", { className: "quiet" }, when(made)),
      el("div", { className: "quiet" }, taught || checked ? `Taught by ${taught}, checked on ${checked}` : "No labels"),
    ),
    isCurrent ? el("span", { className: "badge good" }, "In use") : el("button", { onclick }, action),
  );
}

async function change(path, json, doing) {
  if (isBusy) return;
  isBusy = true;
  report(null);
  $("update").ariaDisabled = "true";
  $("update-status").textContent = doing;
  try {
    if (!(await flush())) throw new Error("Some labels have not reached the server yet. Is it still running?");
    await call(path, { method: "POST", json });
    delete $("accuracy").dataset.edited;
    const { versions } = await call("page/state");
    $("update-status").textContent = `Version ${versions.find((one) => one.is_current).number} is now in use.`;
  } catch (error) {
    $("update-status").textContent = "";
    report(error);
  }
  isBusy = false;
  $("update").ariaDisabled = null;
  dispatchEvent(new Event("stale"));
}

$("accuracy").oninput = () => ($("accuracy").dataset.edited = "true");
$("update-form").onsubmit = (event) => {
  event.preventDefault();
  $("update").focus();
  // A field that the user has emptied takes the accuracy back, which zero stands for.
  const unstated = $("accuracy").dataset.edited ? 0 : null;
  const accuracy = $("accuracy").value ? $("accuracy").valueAsNumber / 100 : unstated;
  change("page/update", { accuracy }, "Teaching and checking the model…");
};
