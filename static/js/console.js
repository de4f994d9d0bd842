// What every page has. Each part only adds to links and forms that work without it.
import "./dialogs.js";
import "./keys.js";
import "./live.js";
import "./palette.js";
import "./rows.js";
import { on, toast } from "./page.js";

const here = document.querySelector(`.sidebar nav [data-section="${document.body.dataset.section}"]`);
here?.setAttribute("aria-current", "page");
if (here) here.parentElement.scrollLeft = here.offsetLeft - 100;

on("click", "[data-switch-theme]", () => {
  const root = document.documentElement;
  const dark = root.dataset.theme ? root.dataset.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  localStorage.theme = root.dataset.theme = dark ? "light" : "dark";
  document.dispatchEvent(new Event("theme"));
});

on("click", "[data-copy]", async (button) => {
  const text = button.dataset.copy || button.previousElementSibling.textContent;
  if (navigator.clipboard) {
    await navigator.clipboard.writeText(text);
  } else {
    // Browsers offer the Clipboard API only over TLS.
    document.addEventListener("copy", (event) => {
      event.clipboardData.setData("text/plain", text);
      event.preventDefault();
    }, { once: true });
    document.execCommand("copy");
  }
  toast("Copied");
});

// Terminals keep their screens there, and the next person at this tab must not find them.
on("submit", "[action$='/sign-out']", () => {
  for (const type of ["visibilitychange", "pagehide"]) window.addEventListener(type, () => sessionStorage.clear());
});

on("click", "[aria-disabled]", (button) => toast(button.title));

on("change", "[data-submit-on-change] :is(select, [type=checkbox])", (field) => field.form.requestSubmit());

document.addEventListener("click", (event) => {
  for (const menu of document.querySelectorAll(".menu[open]")) {
    if (!menu.contains(event.target) || event.target.closest("a, button")) menu.open = false;
  }
});
