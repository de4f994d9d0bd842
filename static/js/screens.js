// Keeps a terminal's screen in the browser's tab, from one page to the next.
import { SerializeAddon } from "../vendor/xterm-addon-serialize/addon-serialize.mjs";

const PREFIX = "screen ";
// The add-on leaves out whether the cursor shows, and how the mouse is reported.
const OTHER_MODES = [25, 1006, 1016];

export class KeptScreen {
  #terminal;
  #key;
  #serializer = new SerializeAddon();
  #modes = new Map();

  constructor(terminal, shell) {
    this.#terminal = terminal;
    this.#key = PREFIX + shell;
    terminal.loadAddon(this.#serializer);
    for (const final of "hl") {
      terminal.parser.registerCsiHandler({ prefix: "?", final }, (modes) => {
        for (const mode of modes) if (OTHER_MODES.includes(mode)) this.#modes.set(mode, `\x1b[?${mode}${final}`);
        return false;
      });
    }
    terminal.parser.registerEscHandler({ final: "c" }, () => (this.#modes.clear(), false));
  }

  /** Draws what was saved, at the size that it had, and gives the receipt that was saved with it. */
  async restore() {
    const saved = JSON.parse(sessionStorage.getItem(this.#key));
    if (!saved) return "";
    this.#terminal.resize(saved.columns, saved.rows);
    await new Promise((drawn) => this.#terminal.write(saved.text, drawn));
    return saved.receipt;
  }

  /** A tab has a few megabytes. Other shells' screens make room first, and then the oldest lines. */
  save(receipt) {
    const { cols: columns, rows, options } = this.#terminal;
    for (const scrollback of [options.scrollback, options.scrollback, 500, 0]) {
      const text = this.#serializer.serialize({ scrollback }) + [...this.#modes.values()].join("");
      try {
        return sessionStorage.setItem(this.#key, JSON.stringify({ columns, rows, text, receipt }));
      } catch {
        for (const key of Object.keys(sessionStorage)) if (key.startsWith(PREFIX)) sessionStorage.removeItem(key);
      }
    }
  }
}
