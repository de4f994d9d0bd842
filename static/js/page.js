// Helpers for the other modules.

/** Listens on the document, so that it also serves elements that arrive later. */
export function on(type, selector, handle) {
  document.addEventListener(type, (event) => {
    const element = event.target.closest?.(selector);
    if (element) handle(element, event);
  });
}

let toastTimer;

export function toast(text) {
  const element = document.getElementById("toast");
  element.textContent = text;
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => (element.textContent = ""), 2500);
}

/** The reason in an error's body, which is a page of the console or the gateway's JSON. */
export function reasonIn(body) {
  try {
    return JSON.parse(body).message;
  } catch {
    const alert = new DOMParser().parseFromString(body, "text/html").querySelector("[role=alert]");
    return alert?.textContent ?? "The server cannot be reached. Try again.";
  }
}

/** A websocket that connects again, ever more slowly, until the server says that it is over. */
export function keepConnected(path, { opened, received, lost, ended }) {
  let delayMs = 250;
  const connect = () => {
    const socket = new WebSocket(new URL(path(), location.href.replace(/^http/, "ws")));
    let over = false;
    socket.binaryType = "arraybuffer";
    socket.onopen = () => opened?.(socket);
    socket.onmessage = ({ data }) => {
      const message = typeof data === "string" ? JSON.parse(data) : new Uint8Array(data);
      delayMs = 250;
      over = message.end !== undefined;
      if (over) ended(message.end);
      else received(message, socket);
    };
    socket.onclose = () => {
      if (over) return;
      lost?.();
      setTimeout(connect, (delayMs = Math.min(delayMs * 2, 10_000)));
    };
  };
  connect();
}
