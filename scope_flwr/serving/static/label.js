// The screen on which images are labelled.

import { $, call, el, kept, refill, report, site } from "./common.js";
import { send } from "./outbox.js";
import { fit, pan, zoom } from "./zoom.js";

export const CANT_TELL = "?";
const NO_FINDING = "none";
const DIGITS = "1234567890";
const STAGES = {
  teach: {
    title: "Teach",
    why: "These images teach the model most.",
    done: "The teaching images are done. Update the model now, or go on with the checking sample.",
  },
  check: {
    title: "Check",
    why: "A random sample that measures the model. Label it in order, and skip none.",
    done: "The checking sample is done. Update the model to read the check.",
  },
  more: {
    title: "Teach more",
    why: "Optional. Each label teaches the model a little more.",
    done: "These images are done. Update the model to teach it.",
  },
  given: {
    title: "From files",
    why: "These labels came from a table or from folders. They teach the model too.",
    done: "These images are done. Update the model to teach it.",
  },
};

let currentId;
let seenId; // The entry whose picture is on the screen. No other can be given a label.
let finished; // The stage that the last label completed.
const pictures = new Map();

const hasFindings = () => site.task === "multilabel";
const ofStage = (purpose) => site.entries.filter((entry) => entry.purpose === purpose);
const inOrder = () => Object.keys(STAGES).flatMap(ofStage);
const byId = (id) => site.entries.find((entry) => entry.id === id);
const current = () => byId(currentId);
const inWords = (label) =>
  label === CANT_TELL ? "can't tell" : label.replaceAll("|", ", ") || "no label";

function namesIn(label) {
  if (!label || label === CANT_TELL) return [];
  return hasFindings() ? label.split("|").filter((name) => name !== NO_FINDING) : [label];
}

/** The model's classes and the added ones. A class keeps its place, and so its key. */
function classes() {
  const used = site.entries.flatMap((entry) => namesIn(entry.label));
  const all = new Set([...site.classes, ...used, ...kept.get("added", [])]);
  const order = [...new Set([...kept.get("order", []).filter((name) => all.has(name)), ...all])];
  kept.set("order", order);
  return order;
}

const typed = () => $("class-name").value.trim();
const matching = () => classes().filter((name) => name.toLowerCase().includes(typed().toLowerCase()));
const spelledAsTyped = () => classes().find((name) => name.toLowerCase() === typed().toLowerCase());
const isUnused = (name) =>
  Boolean(name) && !site.classes.includes(name) && !site.entries.some((entry) => namesIn(entry.label).includes(name));

/** The classes to show as pressed: the label's, or findings that are ticked but not yet saved. */
const ticked = () => kept.get("drafts", {})[currentId] ?? namesIn(current().label);
const setDraft = (id, names) => kept.set("drafts", { ...kept.get("drafts", {}), [id]: names });

export function show() {
  $("no-entries").hidden = site.entries.length > 0;
  $("labelling").hidden = !site.entries.length;
  open(current() ?? byId(kept.get("at")) ?? nextUnlabelled() ?? inOrder()[0], finished);
}

function nextUnlabelled() {
  const all = inOrder();
  const place = all.indexOf(current()) + 1;
  const later = [...all.slice(place), ...all.slice(0, place)].filter((entry) => !entry.label);
  return later.find((entry) => entry.purpose === current()?.purpose) ?? later[0];
}

function open(entry, justFinished) {
  if (!entry) return;
  finished = justFinished;
  currentId = entry.id;
  kept.set("at", entry.id);
  draw();
  showGuess(entry);
  if (seenId !== entry.id) showPicture(entry);
}

function pictureOf({ id }) {
  if (!pictures.has(id)) {
    const loading = call(`page/entries/${id}/picture`).then(URL.createObjectURL);
    loading.catch(() => pictures.delete(id));
    pictures.set(id, loading);
  }
  for (const [old, address] of [...pictures].slice(0, -12)) {
    if (old !== id && old !== currentId && pictures.delete(old)) address.then(URL.revokeObjectURL, () => {});
  }
  return pictures.get(id);
}

async function showPicture(entry) {
  seenId = undefined;
  $("picture").removeAttribute("src");
  $("picture-problem").hidden = true;
  try {
    const address = await pictureOf(entry);
    if (currentId !== entry.id) return;
    $("picture").src = address;
    seenId = entry.id;
    fit();
    const all = inOrder();
    all.slice(all.indexOf(current()) + 1).filter((next) => !next.label).slice(0, 3).forEach(pictureOf);
  } catch (error) {
    if (currentId !== entry.id) return;
    $("picture-problem").textContent = error.message;
    $("picture-problem").hidden = false;
    if (error.status === 422) seenId = entry.id; // Its file cannot be read, so it needs "can't tell".
    if (!error.status) setTimeout(() => currentId === entry.id && seenId === undefined && showPicture(entry), 2000);
  }
}

async function showGuess(entry) {
  const isHidden = entry.purpose === "check";
  $("guess").textContent = isHidden ? "The model's guess is hidden for these." : "";
  if (isHidden) return;
  const { guess } = await call(`page/entries/${entry.id}/guess`).catch(() => ({}));
  if (guess && currentId === entry.id) {
    $("guess").replaceChildren("The model guesses ", el("b", {}, el("bdi", {}, inWords(guess))));
  }
}

function draw() {
  const entry = current();
  const stage = ofStage(entry.purpose);
  const pressed = ticked();
  refill($("stages"), Object.keys(STAGES).filter((purpose) => ofStage(purpose).length).map(stageButton));
  refill($("strip"), stage.map(stripButton));
  refill($("classes"), matching().map((name) => classButton(name, pressed.includes(name))));
  $("classes").classList.toggle("many", classes().length > 6);
  $("position").textContent =
    `${STAGES[entry.purpose].title}: image ${stage.indexOf(entry) + 1} of ${stage.length}`;
  $("purpose").textContent = STAGES[entry.purpose].why;
  $("path").textContent = entry.path.split("/").pop(); // A folder's name may give the class away.
  $("path").title = entry.purpose === "check" ? "" : entry.path;
  $("confirm").hidden = !hasFindings();
  $("confirm").replaceChildren(el("kbd", {}, "Enter"), pressed.length ? "Save these findings" : "Save as no finding");
  $("cant-tell").ariaPressed = String(entry.label === CANT_TELL);
  $("clear").ariaDisabled = String(!entry.label);
  $("add-class").textContent = isUnused(spelledAsTyped()) ? "Remove" : "Add";
  $("add-class").disabled = !typed() || (Boolean(spelledAsTyped()) && !isUnused(spelledAsTyped()));
  const last = kept.get("history", []).at(-1);
  $("undo").ariaDisabled = String(!last);
  $("last").textContent = last ? `Last: image ${last.place}, ${last.label ? inWords(last.label) : "cleared"}` : "";
  $("stage-done").hidden = !finished;
  $("go-on").hidden = !nextUnlabelled();
  $("stage-done-text").textContent = STAGES[finished]?.done ?? "";
}

export function openStage(purpose) {
  open(ofStage(purpose).find((entry) => !entry.label) ?? ofStage(purpose)[0]);
}

function stageButton(purpose) {
  const entries = ofStage(purpose);
  const done = entries.filter((entry) => entry.label).length;
  const onclick = () => openStage(purpose);
  return el(
    "button",
    { onclick, ariaCurrent: purpose === current().purpose ? "true" : null },
    el("b", {}, STAGES[purpose].title),
    el("span", { className: "quiet" }, `${done} of ${entries.length}`),
    el("progress", { value: done / entries.length, ariaHidden: "true" }),
  );
}

function stripButton(entry, place) {
  const title = `Image ${place + 1}: ${inWords(entry.label)}`;
  const isUnknown = entry.label === CANT_TELL;
  const properties = {
    title,
    ariaLabel: title,
    className: isUnknown ? "warn" : entry.label && "labelled",
    ariaCurrent: entry.id === currentId ? "true" : null,
    tabIndex: -1, // The arrow keys move through these.
    onclick: () => open(entry),
  };
  return el("button", properties, isUnknown ? "?" : String(place + 1));
}

function classButton(name, isPressed) {
  const digit = DIGITS[classes().indexOf(name)];
  // The second click of a double click would label the next image unseen.
  const onclick = (event) => (hasFindings() || event.detail < 2) && choose(name);
  return el(
    "button",
    { onclick, ariaPressed: String(isPressed) },
    digit && el("kbd", {}, digit),
    el("bdi", {}, name),
    !site.classes.includes(name) && el("span", { className: "badge" }, "new"),
  );
}

function choose(name) {
  if (name === undefined || seenId !== currentId) return;
  $("class-name").value = "";
  if (!hasFindings()) return give(name);
  const before = ticked();
  setDraft(currentId, classes().filter((other) => before.includes(other) !== (other === name)));
  draw();
}

function confirmFindings() {
  if (hasFindings()) give(ticked().join("|") || NO_FINDING);
}

function store(entry, label) {
  entry.label = label;
  setDraft(entry.id, undefined);
  send(entry, label);
  $("model-badge").hidden = false;
}

function give(label) {
  const entry = current();
  const stage = ofStage(entry.purpose);
  const before = entry.label;
  if (label ? seenId !== currentId : !before) return;
  const step = { id: entry.id, place: stage.indexOf(entry) + 1, before, label };
  kept.set("history", [...kept.get("history", []).slice(-499), step]);
  store(entry, label);
  const isComplete = !before && stage.every((other) => other.label);
  // A finished set stays on the screen, so that a run of keys does not spill into the next.
  open((label && !before && !isComplete && nextUnlabelled()) || entry, isComplete && entry.purpose);
}

function undo() {
  const history = kept.get("history", []);
  const last = history.pop();
  kept.set("history", history);
  const entry = last && byId(last.id);
  if (!entry) return;
  store(entry, last.before);
  open(entry);
}

function step(by) {
  const all = inOrder();
  open(all[all.indexOf(current()) + by]);
}

function addOrRemoveClass() {
  const name = typed();
  if (name === CANT_TELL || name.includes("|") || (hasFindings() && name.toLowerCase() === NO_FINDING)) {
    return report(new Error(`A class cannot be called “${name}”. Choose another name, without “|”.`));
  }
  const [added, known] = [kept.get("added", []), spelledAsTyped()];
  kept.set("added", known ? added.filter((other) => other !== known) : [...added, name]);
  leaveSearch();
}

function leaveSearch() {
  $("class-name").value = "";
  document.activeElement.blur();
  draw();
}

/** What a key does on this screen, if anything. */
export function actionOf(event) {
  if (!current()) return;
  const key = event.key.toLowerCase();
  if (event.ctrlKey || event.metaKey) return key === "z" && !event.shiftKey ? undo : undefined;
  const direction = { arrowleft: [1, 0], arrowright: [-1, 0], arrowup: [0, 1], arrowdown: [0, -1] }[key];
  if (direction && event.shiftKey) return () => pan(60 * direction[0], 60 * direction[1]);
  const repeatable = {
    arrowleft: () => step(-1),
    arrowright: () => step(1),
    "+": () => zoom(1.5),
    "=": () => zoom(1.5),
    "-": () => zoom(1 / 1.5),
  }[key];
  if (repeatable || event.repeat) return repeatable; // A held key must not label a run of images.
  if (DIGITS.includes(key)) return () => choose(classes()[DIGITS.indexOf(key)]);
  if (key === "enter") return event.target.closest("button, a") ? undefined : confirmFindings;
  return {
    x: () => give(CANT_TELL),
    "?": () => give(CANT_TELL),
    delete: () => give(""),
    u: undo,
    backspace: undo,
    n: () => open(nextUnlabelled()),
    z: fit,
    "/": () => $("class-name").focus(),
  }[key];
}

$("go-on").onclick = () => open(nextUnlabelled());
$("previous").onclick = () => step(-1);
$("next").onclick = () => step(1);
$("cant-tell").onclick = (event) => event.detail < 2 && give(CANT_TELL);
$("confirm").onclick = (event) => event.detail < 2 && confirmFindings();
$("clear").onclick = () => give("");
$("undo").onclick = undo;
$("add-class").onclick = addOrRemoveClass;
$("class-name").oninput = draw;
$("class-name").onkeydown = (event) => {
  if (event.key === "Escape") leaveSearch();
};
$("class-form").onsubmit = (event) => {
  event.preventDefault();
  if (!typed()) return leaveSearch();
  // Enter never adds a class, so a slip of the fingers does not make one.
  if (!matching().length) return $("add-class").focus();
  if (!spelledAsTyped() && matching().length > 1) return $("classes").firstChild.focus();
  choose(spelledAsTyped() ?? matching()[0]);
  leaveSearch();
};
// After a click, Enter should save the findings, and not press that button again.
$("labelling").onclick = (event) => {
  if (event.detail && document.activeElement.matches("button")) document.activeElement.blur();
};
