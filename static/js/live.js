// Keeps each element with `data-poll` up to date, in place, for as long as the tab is in view.

const STALE_AFTER_MS = 10_000;
const banner = document.getElementById("stale");
const polls = new Map();
let isReloading = false;

Object.assign(Idiomorph.defaults.callbacks, {
  beforeNodeMorphed(old, fresh) {
    if (old.dataset?.figure && fresh.dataset?.figure) {
      old.dataset.figure = fresh.dataset.figure;
      return false;
    }
    return !(old.hasAttribute?.("data-keep") && old.id === fresh.id);
  },
  // The user sets these, so an update from the server must not reset them.
  beforeAttributeUpdated: (name) => !["open", "checked", "data-cursor", "aria-busy"].includes(name),
});

document.addEventListener("htmx:afterRequest", ({ detail }) => {
  const poll = polls.get(detail.target?.id);
  if (poll && detail.successful) poll.freshAt = Date.now();
});

// Rows must not move while they are being pointed at, read further down, ticked or previewed.
function isHeld(element) {
  if (!element.dataset.heldPoll) return false;
  const inUse = element.querySelector("tbody:hover, tbody:focus-within, tbody :checked") || document.querySelector("#panel:not([hidden])");
  return Boolean(inUse) || element.querySelector(".table").scrollTop > 0;
}

document.addEventListener("htmx:beforeSwap", ({ detail }) => {
  const poll = polls.get(detail.target.id);
  if (poll && !poll.held && isHeld(detail.target)) detail.shouldSwap = false;
});

// A tab that needs the sandbox's guest is drawn for one state. The header, which is polled, has the present one.
function reloadIfOutdated() {
  const drawnFor = document.querySelector("[data-drawn-for]")?.dataset.drawnFor;
  const isInUse = document.querySelector("dialog[open], form[aria-busy], #upload-problem:not([hidden])");
  if (!drawnFor || isInUse || isReloading || drawnFor === document.getElementById("sandbox-header").dataset.reach) return;
  isReloading = true;
  location.reload();
}

async function refresh(element, poll) {
  Object.assign(poll, { busy: true, held: isHeld(element) });
  const options = { source: element, target: element, swap: "morph", select: `#${element.id}` };
  await htmx.ajax("GET", poll.held ? element.dataset.heldPoll : element.dataset.poll, options).catch(() => {});
  Object.assign(poll, { busy: false, askedAt: Date.now() });
  document.dispatchEvent(new Event("refreshed"));
}

function tick() {
  const now = Date.now();
  let staleSince;
  reloadIfOutdated();
  for (const id of polls.keys()) if (!document.getElementById(id)) polls.delete(id);
  for (const element of document.querySelectorAll("[data-poll]")) {
    if (!polls.has(element.id)) polls.set(element.id, { askedAt: now, freshAt: now });
    const poll = polls.get(element.id);
    const everyMs = element.dataset.every * 1000;
    if (document.hidden) poll.hiddenAt = now;
    else if (!poll.busy && now - poll.askedAt >= everyMs) refresh(element, poll);
    if (now - Math.max(poll.freshAt, poll.hiddenAt ?? 0) > everyMs + STALE_AFTER_MS) staleSince = poll.freshAt;
  }
  banner.hidden = !staleSince;
  if (staleSince) {
    const seconds = Math.round((now - staleSince) / 1000);
    const age = seconds < 120 ? `${seconds} seconds` : `${Math.round(seconds / 60)} minutes`;
    banner.textContent = `Updates have stopped. What you see is ${age} old.`;
  }
}

tick();
setInterval(tick, 500);
