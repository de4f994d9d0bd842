// The live terminal. sandboxes/console/sockets/terminal.py describes the messages.
import { FitAddon } from "../vendor/xterm-addon-fit/addon-fit.mjs";
import { Terminal } from "../vendor/xterm/xterm.mjs";
import { keepConnected } from "./page.js";
import { KeptScreen } from "./screens.js";

const INPUT_PIECE_BYTES = 16 << 10;
// Well under the server's window, so that the stream never waits for an acknowledgement that is held back.
const ACKNOWLEDGE_BYTES = 16 << 10;
// After this long without a key, the shell may have taken the size of another browser's window.
const AWAY_MS = 10_000;
const THEME = {
  background: "#0b0c10", foreground: "#e6e7ee", cursor: "#a79fff", selectionBackground: "#39366b",
  black: "#2a2c37", red: "#ff7b7b", green: "#4cc98a", yellow: "#e8b04b",
  blue: "#6cb0ff", magenta: "#c79bff", cyan: "#35c9c1", white: "#d0d2de",
  brightBlack: "#868a9f", brightRed: "#ff9d9d", brightGreen: "#79e0ab", brightYellow: "#f5cc7d",
  brightBlue: "#97c7ff", brightMagenta: "#dbbcff", brightCyan: "#6fe3dc", brightWhite: "#ffffff",
};

const element = document.getElementById("terminal");
const again = document.getElementById("reconnect");
const fontFamily = getComputedStyle(element).getPropertyValue("--mono");
const terminal = new Terminal({ fontFamily, fontSize: 13, lineHeight: 1.15, scrollback: 5000, theme: THEME });
const fit = new FitAddon();
const kept = new KeptScreen(terminal, element.dataset.shell);
// The browser's other tabs that show this shell. It has one size, which is that of the tab in use.
const otherTabs = new BroadcastChannel(`terminal ${element.dataset.shell}`);
// Of the last output that has arrived, and of the last that is on the screen.
const receipts = { arrived: "", drawn: "" };
let socket;
let drawnBytes = 0;
let hasOurSize = false;
let usedAt = 0;

function show(standing, word, note = "") {
  Object.assign(document.getElementById("connection"), { className: `state ${standing}`, textContent: word });
  document.getElementById("connection-note").textContent = note;
  again.hidden = standing !== "ended";
}

function send(message) {
  if (socket?.readyState === WebSocket.OPEN) socket.send(message);
}

function sendInput(bytes) {
  for (let start = 0; start < bytes.length; start += INPUT_PIECE_BYTES) send(bytes.subarray(start, start + INPUT_PIECE_BYTES));
}

function noteSize() {
  hasOurSize = true;
  usedAt = Date.now();
  otherTabs.postMessage({ inUse: !document.hidden });
}

function sendSize() {
  if (socket?.readyState !== WebSocket.OPEN) return;
  send(JSON.stringify({ size: [terminal.cols, terminal.rows] }));
  noteSize();
}

function takeOver() {
  if (!hasOurSize || Date.now() - usedAt > AWAY_MS) sendSize();
  usedAt = Date.now();
}

function acknowledge(bytes, from) {
  if (from !== socket || (drawnBytes += bytes) < ACKNOWLEDGE_BYTES) return;
  send(JSON.stringify({ drawn: drawnBytes }));
  drawnBytes = 0;
}

function draw(output, then) {
  const receipt = receipts.arrived;
  terminal.write(output, () => {
    receipts.drawn = receipt;
    then?.();
  });
}

function received(message, from) {
  if (message instanceof Uint8Array) return draw(message, () => acknowledge(message.length, from));
  if (message.waiting) return show("paused", "waiting", message.waiting);
  receipts.arrived = message.receipt ?? message.start;
  if (!message.shell) return;
  // This sequence resets the terminal, after whatever is still waiting to be drawn.
  draw(message.shell === "new" ? "\x1bc" : "");
  noteSize();
  show("running", "connected", message.shell === "same" ? "Back in your earlier shell" : "");
}

function connect() {
  show("changing", "connecting");
  keepConnected(() => location.pathname + location.search, {
    opened(opened) {
      socket = opened;
      drawnBytes = 0;
      send(JSON.stringify({ size: [terminal.cols, terminal.rows], receipt: receipts.arrived }));
    },
    received,
    lost: () => show("changing", "reconnecting"),
    ended: (why) => show("ended", "closed", why),
  });
  terminal.focus();
}

terminal.loadAddon(fit);
terminal.open(element);
receipts.arrived = receipts.drawn = await kept.restore();
fit.fit();
new ResizeObserver(() => fit.fit()).observe(element);
terminal.onResize(sendSize);
otherTabs.onmessage = ({ data }) => {
  hasOurSize = false;
  if (!data.inUse && !document.hidden) sendSize();
};
// Not `onData`, which also carries the terminal's own answers to a program, from every tab.
for (const type of ["focusin", "keydown", "input", "paste", "pointerdown"]) element.addEventListener(type, takeOver, true);
terminal.onData((text) => sendInput(new TextEncoder().encode(text)));
terminal.onBinary((text) => sendInput(Uint8Array.from(text, (character) => character.charCodeAt(0))));
terminal.attachCustomKeyEventHandler((event) => {
  // Tab belongs to the shell, so the keyboard needs another way out.
  if (event.key === "Escape" && event.shiftKey) {
    document.querySelector("[data-terminal]").focus();
    return false;
  }
  return true;
});
// A browser may discard a hidden tab without another event.
document.addEventListener("visibilitychange", () => (document.hidden ? kept.save(receipts.drawn) : takeOver()));
window.addEventListener("pagehide", () => {
  kept.save(receipts.drawn);
  if (hasOurSize) otherTabs.postMessage({ inUse: false });
});
again.addEventListener("click", connect);
connect();
