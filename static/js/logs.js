// Follows a sandbox's log, or a build's. The server sends lines as HTML that it has escaped.
import { keepConnected, toast } from "./page.js";

const MAX_LINES = 10_000;
const log = document.getElementById("log");
const follow = document.getElementById("follow");
const isBuild = "after" in log.dataset;

const toEnd = () => (log.scrollTop = log.scrollHeight);

function sectionFor(step) {
  if (log.lastElementChild?.dataset.step !== step) {
    const section = Object.assign(document.createElement("details"), { open: true });
    section.dataset.step = step;
    section.append(Object.assign(document.createElement("summary"), { textContent: step }));
    log.append(section);
  }
  return log.lastElementChild;
}

function received({ lines, first, step, after, status }) {
  if (first) log.replaceChildren();
  if (isBuild) log.dataset.after = after;
  if (status) document.querySelector("#build-state .state").textContent = status;
  (isBuild ? sectionFor(step) : log).insertAdjacentHTML("beforeend", lines);
  while (log.childElementCount > MAX_LINES) log.firstElementChild.remove();
  if (follow.ariaPressed === "true") toEnd();
}

// For a failed build, that is where the failed step ends.
toEnd();

if (log.dataset.tail) {
  let lastTop = log.scrollTop;
  log.addEventListener("scroll", () => {
    const atEnd = log.scrollHeight - log.scrollTop - log.clientHeight < 4;
    if (atEnd || log.scrollTop < lastTop) follow.ariaPressed = atEnd;
    lastTop = log.scrollTop;
  });
  follow.addEventListener("click", () => {
    follow.ariaPressed = follow.ariaPressed !== "true";
    if (follow.ariaPressed === "true") toEnd();
  });
  keepConnected(() => (isBuild ? `${log.dataset.tail}?after=${log.dataset.after}` : log.dataset.tail), {
    received,
    opened: () => (follow.textContent = "Follow"),
    lost: () => (follow.textContent = "Reconnecting"),
    ended(why) {
      follow.hidden = true;
      if (isBuild) location.reload();
      else toast(why);
    },
  });
}
