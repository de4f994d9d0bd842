// The cursor, the selection and the preview of a table's rows, and the query that buttons apply to.
import { on } from "./page.js";

const panel = document.getElementById("panel");

export const cursor = () => document.querySelector("[data-row][data-cursor]");

function pointAt(row) {
  cursor()?.removeAttribute("data-cursor");
  row.toggleAttribute("data-cursor", true);
}

export function move(step) {
  const rows = [...document.querySelectorAll("[data-row]")];
  const row = rows[Math.max(rows.indexOf(cursor()) + step, 0)];
  if (!row) return;
  pointAt(row);
  row.querySelector("[data-main]")?.focus({ preventScroll: true });
  row.scrollIntoView({ block: "nearest" });
  if (panel && !panel.hidden) preview(row);
}

export async function preview(row) {
  if (!row?.dataset.sandbox) return;
  pointAt(row);
  await htmx.ajax("GET", `${row.dataset.sandbox}/preview`, { source: panel, target: panel });
  panel.hidden = false;
}

export function closePreview() {
  if (!panel) return;
  panel.hidden = true;
  panel.replaceChildren();
}

on("click", "[data-sandbox]", (row, event) => {
  if (!event.target.closest("a, input") && getSelection().isCollapsed) preview(row);
});
on("click", "[data-close-panel]", closePreview);

on("change", "#results [type=checkbox]", (box) => {
  const boxes = [...box.form.querySelectorAll("[name=sandbox]")];
  if (box.matches("[data-select-all]")) for (const each of boxes) each.checked = box.checked;
  document.getElementById("selected").textContent = `${boxes.filter((each) => each.checked).length} selected`;
});

// Bulk actions and exports take the query that is in the box, whether or not Enter was pressed.
on("input", "#query", (box) => {
  box.closest("main").toggleAttribute("data-typed", box.value.trim() !== box.defaultValue.trim());
  for (const link of document.querySelectorAll("[data-follows-query]")) {
    const url = new URL(link.href);
    url.searchParams.set("q", box.value);
    link.href = url;
  }
});
document.addEventListener("formdata", ({ target, formData }) => {
  if (target.matches("#results")) formData.set("q", document.getElementById("query").value);
});
