// The screen on which a dropped image gets its answer and heatmap.

import { $, bars, call, el, percent, site } from "./common.js";

const MOST_SHOWN = 20;

export function show() {}

async function explain(files) {
  if (!files.length || !site.id) return;
  location.hash = "try";
  const cards = files.slice(0, MOST_SHOWN).map((file) =>
    el("div", { className: "card" }, el("bdi", {}, file.name), ": looking…"),
  );
  const rest = files.length > MOST_SHOWN &&
    el("p", { className: "note warn" }, `Only the first ${MOST_SHOWN} images are answered here.`);
  $("answers").prepend(...(rest ? [rest] : []), ...cards);
  [...$("answers").children].slice(MOST_SHOWN + 1).forEach((card) => card.remove());
  for (const [n, card] of cards.entries()) {
    const file = files[n];
    try {
      if (file.size > site.most_megabytes * 1e6) {
        throw new Error(`${file.name} is larger than the limit of ${site.most_megabytes} MB.`);
      }
      const address = `page/explain?name=${encodeURIComponent(file.name)}`;
      card.replaceWith(answerCard(await call(address, { method: "POST", body: file })));
    } catch (error) {
      card.replaceWith(el("p", { className: "note bad" }, error.message));
    }
  }
}

function answerCard({ prediction, picture, areas }) {
  const { path, label, labels, confidence, probabilities, unsure, unfamiliar, views } = prediction;
  const caption = areas
    ? "The image with the model's mask laid over it."
    : `${views ? `The view "${views[0]}"` : "The image"}, and where the model looked. ` +
      "Bright parts spoke most for the answer.";
  const answer = areas ? "Share of the image" : (label ?? (labels.join(", ") || "No finding"));
  const warning = (text) => el("p", { className: "note warn" }, text);
  return el(
    "div",
    { className: "card columns answer" },
    el(
      "figure",
      {},
      el("img", { src: `data:image/png;base64,${picture}`, alt: caption }),
      el("figcaption", { className: "quiet" }, caption),
    ),
    el(
      "div",
      {},
      el("bdi", { className: "quiet" }, path),
      el("bdi", { className: "big" }, answer),
      confidence !== undefined && el("p", {}, `Confidence ${percent(confidence)}`),
      views && el("p", {}, `These views weighed most: ${views.join(", ")}.`),
      unsure && warning("Unsure: pass this image to a person."),
      unfamiliar && warning("Unfamiliar: this image is unlike those that the model knows."),
      bars(Object.entries(areas ?? probabilities)),
      !site.check && el("p", { className: "quiet" }, "This model has not been checked here."),
    ),
  );
}

$("choose").onclick = () => $("files").click();
$("files").onchange = () => {
  explain([...$("files").files]);
  $("files").value = "";
};
addEventListener("paste", (event) => explain([...event.clipboardData.files]));
addEventListener("dragover", (event) => {
  event.preventDefault();
  document.body.classList.add("dragging");
});
addEventListener("dragleave", () => document.body.classList.remove("dragging"));
addEventListener("drop", (event) => {
  event.preventDefault();
  document.body.classList.remove("dragging");
  explain([...event.dataTransfer.files]);
});
