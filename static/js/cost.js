// After Back, a browser may show a page as it was left: with the old figures, under the choices that led away from them.
window.addEventListener("pageshow", (event) => {
  if (!event.persisted) return;
  for (const form of document.querySelectorAll("form[data-as-served]")) form.reset();
});
