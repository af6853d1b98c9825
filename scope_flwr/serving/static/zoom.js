// Zoom and pan the picture, by wheel, drag, pinch, double click, buttons and keys.

import { $ } from "./common.js";

const MOST = 16;
const frame = $("frame");
const fingers = new Map();
let scale = 1;
let x = 0; // How far the picture's centre is from the frame's, in pixels.
let y = 0;

export function pan(right, down) {
  const { naturalWidth: width, naturalHeight: height } = $("picture");
  const shown = scale * Math.min(frame.clientWidth / width, frame.clientHeight / height) || 0;
  const within = (value, excess) => Math.sign(value) * Math.min(Math.abs(value), Math.max(excess / 2, 0));
  x = within(x + right, shown * width - frame.clientWidth) || 0;
  y = within(y + down, shown * height - frame.clientHeight) || 0;
  $("picture").style.transform = `translate(${x}px, ${y}px) scale(${scale})`;
  $("zoom-fit").textContent = `${+scale.toFixed(1)}×`;
}

/** Multiply the zoom, and keep still what lies under the pointer, or else in the centre. */
export function zoom(factor, pointer) {
  const box = frame.getBoundingClientRect();
  const stillX = pointer ? pointer.clientX - box.left - box.width / 2 : 0;
  const stillY = pointer ? pointer.clientY - box.top - box.height / 2 : 0;
  const next = Math.min(Math.max(scale * factor, 1), MOST);
  const growth = next / scale - 1;
  scale = next;
  pan((x - stillX) * growth, (y - stillY) * growth);
}

export const fit = () => zoom(0);

$("zoom-in").onclick = () => zoom(1.5);
$("zoom-out").onclick = () => zoom(1 / 1.5);
$("zoom-fit").onclick = fit;
frame.ondblclick = (event) => zoom(scale > 1 ? 0 : 3, event);
frame.onwheel = (event) => {
  event.preventDefault();
  zoom(Math.exp(-event.deltaY / 400), event);
};
frame.onpointerdown = (event) => {
  if (event.button) return;
  frame.setPointerCapture(event.pointerId);
  fingers.set(event.pointerId, event);
};
frame.onpointerup = frame.onpointercancel = (event) => fingers.delete(event.pointerId);
frame.onpointermove = (event) => {
  const before = fingers.get(event.pointerId);
  if (!before) return;
  const other = [...fingers.values()].find((finger) => finger !== before);
  const apart = (one) => Math.hypot(one.clientX - other.clientX, one.clientY - other.clientY) || 1;
  if (other) zoom(apart(event) / apart(before), other);
  else pan(event.clientX - before.clientX, event.clientY - before.clientY);
  fingers.set(event.pointerId, event);
};
