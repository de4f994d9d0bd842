// What a user of the JavaScript SDK does. Any failed assertion ends it with a non-zero status.
import assert from "node:assert/strict";
import { Sandbox } from "@e2b/code-interpreter";
import { CommandExitError } from "e2b";

const sandbox = await Sandbox.create("base", { metadata: { from: "java script" }, envs: { WHO: "js" } });
try {
  const lines = [];
  const result = await sandbox.commands.run("echo $WHO; echo oops >&2", { onStdout: (text) => lines.push(text) });
  assert.deepEqual([lines.join(""), result.stderr, result.exitCode], ["js\n", "oops\n", 0]);
  await assert.rejects(sandbox.commands.run("exit 3"), (error) => error instanceof CommandExitError && error.exitCode === 3);

  const bytes = Uint8Array.from({ length: 300_000 }, (_, index) => index % 251);
  await sandbox.files.write("dir/bytes", bytes.buffer);
  assert.deepEqual(await sandbox.files.read("dir/bytes", { format: "bytes" }), bytes);
  await sandbox.files.write([{ path: "dir/a b", data: "one" }, { path: "dir/é", data: "two" }]);
  assert.deepEqual((await sandbox.files.list("dir")).map((entry) => entry.name).sort(), ["a b", "bytes", "é"]);
  assert.equal(await (await fetch(await sandbox.downloadUrl("dir/a b"))).text(), "one");

  let notice;
  const noticed = new Promise((resolve) => (notice = resolve));
  const watcher = await sandbox.files.watchDir("dir", notice);
  await sandbox.files.write("dir/new", "");
  assert.equal((await noticed).name, "new");
  await watcher.stop();

  let screen = "";
  const terminal = await sandbox.pty.create({ cols: 91, rows: 27, onData: (data) => (screen += Buffer.from(data)) });
  await sandbox.pty.sendInput(terminal.pid, new TextEncoder().encode("stty size; exit\n"));
  await terminal.wait();
  assert.match(screen, /27 91/);

  await sandbox.runCode("x = 20");
  await sandbox.pause();
  const resumed = await Sandbox.connect(sandbox.sandboxId);
  assert.equal((await resumed.runCode("x + 22")).text, "42");
  assert.equal((await resumed.runCode("1 / 0")).error.name, "ZeroDivisionError");

  const [child] = await resumed.fork({ count: 1 });
  assert.equal((await child.runCode("x")).text, "20");
  await child.kill();

  const listed = await Sandbox.list({ query: { metadata: { from: "java script" } } }).nextItems();
  assert.deepEqual(listed.map((info) => info.sandboxId), [sandbox.sandboxId]);
} finally {
  await sandbox.kill();
}
assert.equal(await sandbox.isRunning(), false);
console.log("toured");
