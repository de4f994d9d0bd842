"""A real sandbox's files, through the console and the gateway."""

import re
from urllib.parse import quote

import pytest

from sandboxes.console.files import MAX_TEXT_BYTES
from tests.console.support import CSRF

NAMES = ["a; b; c.txt", 'say "hi".txt', "back\\slash\\", "\\first", "全角\u3000空白.txt", " edge ", "two\nlines"]


@pytest.fixture(scope="module")
def sandbox(crew):
    return crew.create()


def upload(crew, sandbox, folder, *dispositions):
    parts = [f'name="csrfmiddlewaretoken"\r\n\r\n{CSRF}', *(f"{each}\r\n\r\ndata" for each in dispositions)]
    body = "".join(f"--cut\r\nContent-Disposition: form-data; {part}\r\n" for part in parts) + "--cut--\r\n"
    path, headers = f"sandboxes/{sandbox.sandbox_id}/upload", {"Content-Type": "multipart/form-data; boundary=cut"}
    return crew.ask("member", "POST", path, headers, params={"path": folder}, content=body)


def test_a_name_arrives_as_it_is_from_a_form_and_from_the_script(crew, sandbox):
    as_a_browser = [name.replace('"', "%22").replace("\n", "%0A") for name in NAMES]
    upload(crew, sandbox, "/tmp/form", *(f'name="file"; filename="{name}"' for name in as_a_browser))
    assert {entry.name for entry in sandbox.files.list("/tmp/form")} == set(NAMES)
    names = {*NAMES, "%22"}
    upload(crew, sandbox, "/tmp/script", *(f'name="encoded_file"; filename="{quote(name)}"' for name in names))
    assert {entry.name for entry in sandbox.files.list("/tmp/script")} == names


def test_a_part_that_cannot_be_read_is_not_skipped(crew, sandbox):
    assert upload(crew, sandbox, "/tmp", 'name="file"; filename="ok"', 'name="file"; filename="a"b').status_code == 400


def test_a_download_keeps_its_name_but_for_control_characters(crew, sandbox):
    sandbox.files.write("/tmp/全\u3000角\u00a0\u202e.txt", "data")
    answer = crew.get("member", f"sandboxes/{sandbox.sandbox_id}/download", path="/tmp/全\u3000角\u00a0\u202e.txt")
    assert answer.headers["Content-Disposition"].endswith(quote("全\u3000角\u00a0_.txt"))


def test_a_preview_says_exactly_when_it_is_cut(crew, sandbox):
    sandbox.files.write("/tmp/whole", "x" * MAX_TEXT_BYTES)
    sandbox.files.write("/tmp/long", "x" + "é" * MAX_TEXT_BYTES)
    sandbox.commands.run("ln -s long /tmp/link")
    at = f"sandboxes/{sandbox.sandbox_id}/files"
    assert "Download it for the rest" not in crew.get("member", at, path="/tmp/whole").text
    page = crew.get("member", at, path="/tmp/link").text
    assert "Download it for the rest" in page and ">512 KiB<" in page and "\ufffd" not in page


def test_a_failed_transfer_is_explained_on_a_page_and_in_the_audit_trail(crew, sandbox):
    missing = crew.get("member", f"sandboxes/{sandbox.sandbox_id}/download", path="/tmp/<missing>")
    assert (missing.status_code, missing.headers["Content-Type"]) == (404, "text/html; charset=utf-8")
    assert "/tmp/&lt;missing&gt;&#x27; does not exist" in missing.text and "files?path=%2Ftmp" in missing.text
    refused = upload(crew, sandbox, "/etc/passwd", 'name="file"; filename="below"')
    assert refused.status_code == 400 and "is not a directory" in refused.text
    trail = crew.get("viewer", "activity", q=sandbox.sandbox_id).text
    newest = re.findall(r'<b>(file\.\w+)</b>.*?class="grow clip muted" title="(.*?): ', trail, re.S)[:2]
    assert newest == [("file.upload_failed", "/etc/passwd/below"), ("file.download_failed", "/tmp/&lt;missing&gt;")]
    assert trail.count('title="/tmp/&lt;missing&gt;') == 1
