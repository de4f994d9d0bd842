// The JavaScript kernel. V8's REPL mode gives it top-level await and lets a cell declare a name again.
"use strict";

const fs = require("fs");
const inspector = require("inspector");
const net = require("net");
const readline = require("readline");
const util = require("util");
const vm = require("vm");

const REQUESTS_FD = 3;
const EVENTS_FD = 4;
const MAX_EVENT_BYTES = 32 << 20;
const IMPORT_STATEMENT = /^import\s*(?:([^'"]*?)\s*from\s*)?("[^"\n]*"|'[^'\n]*');?/;
const IMPORT_CALL = /(?<![.\w$])import(?=\s*\()/g;
const AsyncFunction = (async () => {}).constructor;

const session = new inspector.Session();
let cellCount = 0;
let interrupt = null;

function writeLine(line) {
  const data = Buffer.from(`${line}\n`);
  for (let sent = 0; sent < data.length; ) sent += fs.writeSync(EVENTS_FD, data, sent);
}

function emit(event) {
  const escape = (character) => `\\u${character.charCodeAt(0).toString(16).padStart(4, "0")}`;
  const line = JSON.stringify(event).replace(/[\u007f-\uffff]/g, escape);
  if (line.length < MAX_EVENT_BYTES) writeLine(line);
  else emit({ type: "error", name: "ResultTooLarge", value: "over 32 MiB: write it to a file", traceback: "" });
}

function emitError(error) {
  if (!util.types.isNativeError(error)) {
    const value = typeof error === "string" ? error : util.inspect(error);
    return emit({ type: "error", name: "Error", value, traceback: "" });
  }
  const lines = String(error.stack).split("\n");
  const ours = lines.findIndex((line) => line.includes("node:inspector") || line.includes(__filename));
  const traceback = lines.slice(0, ours < 0 ? lines.length : ours).join("\n");
  emit({ type: "error", name: String(error.name), value: String(error.message), traceback });
}

function emitResult(value) {
  const text = typeof value === "string" ? value : util.inspect(value);
  const event = { type: "result", is_main_result: true, text };
  const plain = Array.isArray(value) || (value && Object.getPrototypeOf(value) === Object.prototype);
  try {
    if (plain) event.json = JSON.parse(JSON.stringify(value));
  } catch {
    // It has a cycle or a BigInt, so the text is all there is.
  }
  emit(event);
}

// Turns the inspector's description of a value into the value.
function fetchValue(remote) {
  let receiver;
  session.post("Runtime.evaluate", { expression: "__aenv", objectGroup: "cell" }, (_, answer) => {
    receiver = answer.result.objectId;
  });
  const { objectId, unserializableValue, value } = remote;
  session.post("Runtime.callFunctionOn", {
    objectId: receiver,
    functionDeclaration: "function (value) { this.value = value; }",
    arguments: [{ objectId, unserializableValue, value }],
  });
  return globalThis.__aenv.value;
}

function evaluate(code) {
  return new Promise((resolve, reject) => {
    interrupt = () => reject(new Error("The cell was interrupted"));
    const expression = `${code}\n//# sourceURL=cell-${cellCount}`;
    const parameters = { expression, replMode: true, awaitPromise: true, objectGroup: "cell" };
    globalThis.__aenv.post = () =>
      session.post("Runtime.evaluate", parameters, (error, answer) => (error ? reject(error) : resolve(answer)));
    // A signal handler cannot run during a busy loop, but this option can end one.
    vm.runInThisContext("__aenv.post()", { breakOnSigint: true });
  });
}

function asDynamicImport(clause, specifier) {
  const module = `await __aenv.import(${specifier})`;
  if (!clause) return `void (${module});`;
  const namespace = clause.match(/\*\s*as\s+([\w$]+)/);
  const named = clause.match(/\{([^}]*)\}/);
  const fallback = clause.match(/^[\w$]+/);
  const pattern = [fallback && `default: ${fallback[0]}`, named && named[1].replace(/\s+as\s+/g, ": ")];
  const bindings = [namespace && namespace[1], `{ ${pattern.filter(Boolean).join(", ")} }`];
  return `const ${bindings.filter(Boolean).map((binding) => `${binding} = ${module}`).join(", ")};`;
}

// Rewrites the import statement that V8 complained of. Searching the text would also find those inside strings.
function rewriteImport(code, { lineNumber, columnNumber, exception, stackTrace }) {
  if (stackTrace || !/^SyntaxError: Cannot use import statement/.test(exception?.description)) return null;
  const lines = code.split("\n").slice(0, lineNumber);
  const start = lines.reduce((offset, line) => offset + line.length + 1, columnNumber);
  const match = code.slice(start).match(IMPORT_STATEMENT);
  return match && code.slice(0, start) + asDynamicImport(match[1], match[2]) + code.slice(start + match[0].length);
}

function compiles(code) {
  try {
    return Boolean(new AsyncFunction(code));
  } catch {
    return false;
  }
}

// Evaluated code has no `import()` of its own. A stray "@" tells a real call from one in a string or a comment.
function rewriteImportCalls(code) {
  return code.replace(IMPORT_CALL, (word, offset) => {
    const compilesWith = (text) => compiles(code.slice(0, offset) + text + code.slice(offset + word.length));
    return compilesWith("__aenv.import") && !compilesWith("@") ? "__aenv.import" : word;
  });
}

async function runCell(code) {
  const { result, exceptionDetails } = await evaluate(rewriteImportCalls(code));
  if (exceptionDetails) {
    const rewritten = rewriteImport(code, exceptionDetails);
    return rewritten ? runCell(rewritten) : emitError(fetchValue(exceptionDetails.exception ?? result));
  }
  if (result.type !== "undefined") emitResult(fetchValue(result));
}

function setVariables(variables) {
  for (const [name, value] of Object.entries(variables)) {
    if (value === null) delete process.env[name];
    else process.env[name] = value;
  }
}

async function serve(line) {
  const request = JSON.parse(line);
  setVariables(request.env_changes);
  const before = Object.fromEntries(Object.keys(request.env).map((name) => [name, process.env[name] ?? null]));
  setVariables(request.env);
  cellCount += 1;
  writeLine("started");
  await runCell(request.code).catch(emitError);
  interrupt = null;
  setVariables(before);
  session.post("Runtime.releaseObjectGroup", { objectGroup: "cell" });
  await Promise.all([process.stdout, process.stderr].map((stream) => new Promise((sent) => stream.write("", sent))));
  writeLine("done");
}

module.exports = (importModule) => {
  Object.defineProperty(globalThis, "__aenv", { value: { import: importModule } });
  session.connect();
  // Otherwise the output of a busy loop would pile up in memory instead of reaching the client.
  for (const stream of [process.stdout, process.stderr]) stream._handle?.setBlocking(true);
  process.on("SIGINT", () => interrupt?.());
  process.on("uncaughtException", (error) => console.error("Uncaught", error));
  const input = new net.Socket({ fd: REQUESTS_FD, writable: false });
  readline.createInterface({ input }).on("line", serve).on("close", process.exit);
  writeLine("ready");
};
