// Shows in a dialog the forms that are otherwise pages of their own.
import { on, reasonIn } from "./page.js";

const dialog = document.getElementById("dialog");
const content = document.getElementById("dialog-content");

function show() {
  if (!dialog.open) dialog.showModal();
  dialog.ariaLabel = content.querySelector("h1")?.textContent ?? "Error";
  (content.querySelector("[aria-invalid]") ?? content.querySelector("input:not([type=hidden]), select"))?.focus();
}

function complain(event) {
  if (event.detail.target !== content) return;
  if (!dialog.open) content.replaceChildren();
  content.querySelector(":scope > .notice")?.remove();
  const notice = Object.assign(document.createElement("p"), { className: "notice error", role: "alert" });
  notice.textContent = reasonIn(event.detail.xhr.responseText);
  content.append(notice);
  show();
}

document.addEventListener("htmx:afterSwap", (event) => event.detail.target === content && show());
document.addEventListener("htmx:responseError", complain);
document.addEventListener("htmx:sendError", complain);

on("click", "a[data-dialog]", (link, event) => {
  if (event.ctrlKey || event.metaKey || event.shiftKey) return;
  event.preventDefault();
  htmx.ajax("GET", link.href, { source: content, target: content });
});

on("submit", "form[method=post]", async (form, event) => {
  if (event.defaultPrevented) return;
  // A second click must not start a second sandbox.
  if (form.ariaBusy) return event.preventDefault();
  form.ariaBusy = "true";
  if (!form.matches("#dialog [data-in-dialog], #results")) return;
  event.preventDefault();
  const values = new FormData(form, event.submitter);
  // A field called "action" hides the form's own property.
  await htmx.ajax("POST", form.getAttribute("action"), { source: content, target: content, values }).catch(() => {});
  form.ariaBusy = null;
});

window.addEventListener("pageshow", () => {
  for (const form of document.querySelectorAll("form[aria-busy]")) form.ariaBusy = null;
});

on("click", "[data-open]", (button) => document.getElementById(button.dataset.open).showModal());

on("click", "[data-close]", (button, event) => {
  event.preventDefault();
  if (button.closest("dialog")) button.closest("dialog").close();
  else history.back();
});

dialog.addEventListener("close", () => {
  if (content.querySelector("[data-reload-after]")) location.reload();
  content.replaceChildren();
});
