// Sends files as soon as they are chosen or dropped, and shows how far it has got.
import { reasonIn } from "./page.js";

const form = document.getElementById("upload");

function send() {
  const progress = form.querySelector("progress");
  const problem = document.getElementById("upload-problem");
  const request = new XMLHttpRequest();
  request.upload.onprogress = ({ loaded, total }) => Object.assign(progress, { max: total, value: loaded });
  request.onloadend = () => {
    if (request.status === 200) return location.reload();
    Object.assign(problem, { hidden: false, textContent: reasonIn(request.responseText) });
    progress.hidden = true;
    form.reset();
  };
  request.open("POST", form.action);
  request.send(new FormData(form));
  progress.hidden = false;
  problem.hidden = true;
}

if (form) {
  form.file.addEventListener("change", () => form.file.files.length && send());
  document.addEventListener("dragover", (event) => event.preventDefault());
  document.addEventListener("drop", (event) => {
    event.preventDefault();
    form.file.files = event.dataTransfer.files;
    if (form.file.files.length) send();
  });
}
