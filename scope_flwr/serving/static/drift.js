// The screen that says whether recent images still look like the site's baseline.

import { $, bars, call, count, el, percent, when } from "./common.js";

export async function show() {
  const drift = await call("drift");
  const [tone, verdict] = verdictOf(drift);
  $("drift-badge").hidden = !drift.images_changed;
  $("drift-verdict").className = `note ${tone}`;
  if ($("drift-verdict").textContent !== verdict) $("drift-verdict").textContent = verdict;
  $("drift-words").textContent = drift.summary;
  $("drift-chart").replaceChildren(...(drift.history.length ? chart(drift.history) : []));
  const share = (n) => percent(n / drift.images);
  $("drift-counts").textContent = drift.images
    ? `Of the last ${count(drift.images, "image")}, ${share(drift.unsure)} were unsure and ` +
      `${share(drift.unfamiliar)} unfamiliar.`
    : "None yet. Images count here when your laboratory's system sends them to this server. " +
      "The count starts again when the server does.";
  const shares = Object.entries(drift.answers).map(([name, n]) => [name, n / drift.images]);
  $("drift-mix").replaceChildren(bars(shares));
}

function verdictOf(drift) {
  if (drift.images_changed) return ["bad", "Yes. Do not rely on the answers until you know why."];
  if (drift.images_changed === null) return ["", "There is no way to tell yet."];
  return ["good", drift.mix_changed ? "No. Only the mix of classes has changed." : "No."];
}

function shape(tag, attributes, ...children) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

function chart(history) {
  const top = Math.max(1.5, ...history.map((point) => point.score));
  const x = (n) => 30 + (560 * (n + 1)) / history.length;
  const y = (score) => 190 - (175 * Math.max(score, 0)) / top;
  const level = (score, kind) => [
    shape("line", { x1: 25, x2: 600, y1: y(score), y2: y(score), class: kind }),
    shape("text", { x: 8, y: y(score) + 4, class: kind }, String(score)),
  ];
  const dot = ({ score, time }, n) =>
    shape(
      "circle",
      { cx: x(n), cy: y(score), r: 3.5, class: score >= 1 ? "alarm" : "" },
      shape("title", {}, `${when(time)}: ${score.toFixed(2)}`),
    );
  const latest = `The score is ${history.at(-1).score.toFixed(2)}. The alarm is at 1, the dashed line.`;
  const drawing = shape(
    "svg",
    { viewBox: "0 0 600 215", role: "img", "aria-label": latest },
    ...level(0, ""),
    ...level(1, "alarm"),
    shape("polyline", { points: history.map((point, n) => `${x(n)},${y(point.score)}`).join(" ") }),
    ...history.map(dot),
    shape("text", { x: 25, y: 210 }, when(history[0].time)),
    shape("text", { x: 600, y: 210, "text-anchor": "end" }, when(history.at(-1).time)),
  );
  return [el("h3", {}, "Distance from the baseline"), el("p", { className: "quiet" }, latest), drawing];
}
