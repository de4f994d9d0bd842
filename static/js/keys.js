// Keyboard shortcuts. None fires inside a field, a dialog or the terminal.
import { closePreview, cursor, move, preview } from "./rows.js";

const SEQUENCE_MS = 1500;
let pressedGAt = -Infinity;

const SHORTCUTS = {
  "/": () => document.querySelector("main [type=search]")?.select(),
  "?": () => document.getElementById("help").showModal(),
  g: () => (pressedGAt = performance.now()),
  j: () => move(1),
  k: () => move(-1),
  p: () => preview(cursor()),
  x: () => cursor()?.querySelector("[name=sandbox]")?.click(),
  t() {
    const sandbox = cursor()?.dataset.sandbox;
    if (sandbox) location.assign(`${sandbox}/terminal`);
    else document.querySelector("[data-terminal]")?.click();
  },
  Escape() {
    closePreview();
    for (const menu of document.querySelectorAll(".menu[open]")) menu.open = false;
  },
};

document.addEventListener("keydown", (event) => {
  if (event.target.closest("#terminal") || document.querySelector("dialog[open]")) return;
  if (event.target.matches("input:not([type=checkbox]), textarea, select")) {
    if (event.key === "Escape") event.target.blur();
    return;
  }
  if (event.ctrlKey || event.metaKey || event.altKey) {
    if (event.key !== "k" || event.altKey) return;
    document.getElementById("palette").showModal();
  } else if (performance.now() - pressedGAt < SEQUENCE_MS) {
    pressedGAt = -Infinity;
    document.querySelector(`.sidebar [data-key="${CSS.escape(event.key)}"]`)?.click();
  } else if (event.key === "Enter" && !event.target.closest("a, button, summary")) {
    cursor()?.querySelector("[data-main]")?.click();
  } else if (Object.hasOwn(SHORTCUTS, event.key)) {
    SHORTCUTS[event.key]();
  } else {
    return;
  }
  event.preventDefault();
});
