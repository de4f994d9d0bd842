// The palette: the pages, this page's actions, and a jump to whatever is pasted.

const palette = document.getElementById("palette");
const form = palette.querySelector("form");
const list = palette.querySelector("ul");
let choices = [];
let chosen = 0;

function draw() {
  const text = form.q.value.trim();
  const links = document.querySelectorAll(".sidebar nav a, .heading a.button, .tabs a");
  choices = [...links]
    .map((link) => ({ label: link.textContent.trim(), key: link.dataset.key, href: link.href, go: () => link.click() }))
    .filter(({ label }) => label.toLowerCase().includes(text.toLowerCase()));
  if (text) {
    const href = `${form.action}?${new URLSearchParams({ q: text })}`;
    choices.push({ label: `Find “${text}”`, href, go: () => location.assign(href) });
  }
  chosen = (chosen + choices.length) % choices.length;
  list.replaceChildren(...choices.map(item));
}

function item({ label, key, href }, index) {
  const link = Object.assign(document.createElement("a"), { href, textContent: label });
  link.toggleAttribute("data-cursor", index === chosen);
  if (key) link.append(Object.assign(document.createElement("kbd"), { textContent: `g ${key}` }));
  link.onclick = (event) => choose(event, index);
  const row = document.createElement("li");
  row.append(link);
  return row;
}

function choose(event, index) {
  const { go } = choices[index];
  event.preventDefault();
  palette.close();
  go();
}

form.addEventListener("submit", (event) => choose(event, chosen));
form.addEventListener("input", () => {
  chosen = 0;
  draw();
});
form.addEventListener("keydown", (event) => {
  const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
  if (!step) return;
  event.preventDefault();
  chosen += step;
  draw();
});
palette.addEventListener("close", () => {
  form.reset();
  chosen = 0;
  draw();
});
palette.addEventListener("click", (event) => event.target === palette && palette.close());
draw();
