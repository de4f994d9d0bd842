// Sends files and folders as soon as they are chosen or dropped, and shows how far it has got.
import { reasonIn, toast } from "./page.js";

const MAX_FILES = 2000;
const MAX_PROBLEMS_SHOWN = 10;
const form = document.getElementById("upload");

const promised = (call) => new Promise((resolve, reject) => call(resolve, reject));

/** Adds what was dropped to `files`, each with the folder that it goes to. */
async function collect(entry, folder, files, problems) {
  if (files.length > MAX_FILES) return;
  const path = folder + entry.name;
  try {
    if (entry.isFile) return void files.push({ folder, file: await promised(entry.file.bind(entry)) });
    const reader = entry.createReader();
    let isEmpty = true;
    for (let batch; (batch = await promised(reader.readEntries.bind(reader))).length; isEmpty = false) {
      for (const each of batch) await collect(each, `${path}/`, files, problems);
    }
    if (isEmpty) problems.push(`${path}: An empty folder is not uploaded.`);
  } catch {
    problems.push(`${path}: The browser cannot read it.`);
  }
}

/** Gives the reason if it fails. */
async function sendOne({ folder, file }, onProgress) {
  const url = new URL(form.action);
  if (folder) url.searchParams.set("path", `${url.searchParams.get("path").replace(/\/$/, "")}/${folder}`);
  const body = new FormData();
  body.append("csrfmiddlewaretoken", form.csrfmiddlewaretoken.value);
  body.append("encoded_file", file, encodeURIComponent(file.name.toWellFormed()));
  const request = new XMLHttpRequest();
  request.upload.onprogress = ({ loaded, total }) => onProgress(loaded / total);
  request.open("POST", url);
  request.setRequestHeader("Accept", "application/json");
  request.send(body);
  await promised((done) => (request.onloadend = done));
  if (request.status === 204) return;
  // That is the page to sign in on.
  if (request.status === 200) return "You have been signed out.";
  const isReadable = request.status || (await file.slice(0, 1).arrayBuffer().catch(() => false));
  return isReadable ? reasonIn(request.responseText) : "The browser cannot read it.";
}

async function send(chosen, dropped = []) {
  if (form.ariaBusy) return toast("Wait for the upload that is under way");
  const progress = form.querySelector("progress");
  const notice = document.getElementById("upload-problem");
  const files = chosen.map((file) => ({ folder: "", file }));
  const problems = [];
  form.ariaBusy = "true";
  notice.hidden = true;
  for (const entry of dropped) await collect(entry, "", files, problems);
  if (files.length > MAX_FILES) {
    files.length = problems.length = 0;
    problems.push(`That is over ${MAX_FILES} files. Upload an archive, or use "aenv upload".`);
  }

  // One more for each, so that empty files count too.
  Object.assign(progress, { hidden: false, value: 0, max: files.reduce((sum, { file }) => sum + file.size + 1, 0) });
  let doneBytes = 0;
  let sent = 0;
  for (const each of files) {
    const problem = await sendOne(each, (share) => (progress.value = doneBytes + share * each.file.size));
    doneBytes += each.file.size + 1;
    if (problem) problems.push(`${each.folder}${each.file.name}: ${problem}`);
    else sent += 1;
  }
  form.ariaBusy = null;
  progress.hidden = true;
  form.reset();
  if (!problems.length) return location.reload();

  const lines = [files.length ? `Uploaded ${sent} of ${files.length}.` : "Nothing was uploaded.", ...problems.slice(0, MAX_PROBLEMS_SHOWN)];
  if (problems.length > MAX_PROBLEMS_SHOWN) lines.push(`And ${problems.length - MAX_PROBLEMS_SHOWN} more.`);
  Object.assign(notice, { hidden: false, textContent: `${lines.join("\n")}\n` });
  notice.append(Object.assign(document.createElement("a"), { href: location.href, textContent: "Show the folder as it is now" }));
}

if (form) {
  form.file.addEventListener("change", () => form.file.files.length && send([...form.file.files]));
  document.addEventListener("dragover", (event) => event.preventDefault());
  document.addEventListener("drop", (event) => {
    event.preventDefault();
    // They can be read only during the event. Only a folder needs its entry.
    const items = [...event.dataTransfer.items].filter((item) => item.kind === "file");
    const folders = items.map((item) => item.webkitGetAsEntry()).filter((entry) => entry?.isDirectory);
    const files = items.filter((item) => !item.webkitGetAsEntry()?.isDirectory).map((item) => item.getAsFile());
    if (items.length) send(files, folders);
  });
  window.addEventListener("beforeunload", (event) => form.ariaBusy && event.preventDefault());
}
