"""The console in Chromium, against real sandboxes."""

import os
import re

import pytest
from playwright.sync_api import expect

from tests.console.browsing import SCHEMES, go, press, run_in_terminal, serious_problems, sign_in, submit
from tests.console.support import MARKUP
from tests.support.waiting import wait_until
from tests.templates.images import Image, busybox_layer
from tests.templates.registries import run_registry

pytestmark = [pytest.mark.browser, pytest.mark.slow, pytest.mark.timeout(600)]

PASSWORD = "correct horse 7"


def test_from_the_first_link_to_the_cost_report(page, gvisor, api, tmp_path):
    page.goto(re.search(r"http\S+/console/join/\S+", gvisor.output)[0])
    submit(page, "Create account", username="ada", password1=PASSWORD, password2=PASSWORD)
    page.locator(".account summary").click()
    page.get_by_role("button", name="Sign out").click()
    submit(page, "Sign in", username="ada", password=PASSWORD)

    go(page, "Templates")
    with run_registry(tmp_path) as registry:
        press(page, "New template")
        image = registry.push("tiny", Image(busybox_layer()))
        submit(page, "Build", name="tiny", image=image, commands="echo built $((6 * 7))", memory_mib="256")
        expect(page.get_by_role("log")).to_contain_text("built 42")
        expect(page.locator("#build-state")).to_have_text("ready")
        expect(page.locator("[data-step='Step 1'] summary")).to_contain_text(re.compile(r"RUN echo built.*\d m?s$"))

    press(page, "Launch")
    submit(page, "Start", metadata="run=journey")
    state = page.locator("#sandbox-state")
    expect(state).to_have_text("running")
    parent_id = page.locator("h1").inner_text()
    press(page, "Terminal")
    run_in_terminal(page, "echo $(id -un) in $PWD.", "root in /.")
    run_in_terminal(page, "KEPT=$((6 * 7)); printf '\\033[32m%s\\033[0m\\n' green$KEPT", "green42")
    expect(page.locator(".xterm-fg-2").last).to_have_text("green42")

    press(page, "Files")
    # More than the gateway would pass to Django.
    content = os.urandom(6 << 20)
    expect(page.locator("#upload")).to_be_visible()
    page.wait_for_load_state()
    page.locator("[type=file]").set_input_files({"name": "é.bin", "mimeType": "text/plain", "buffer": content})
    with page.expect_download() as download:
        page.get_by_role("link", name="Download é.bin").click()
    assert (download.value.suggested_filename, download.value.path().read_bytes()) == ("é.bin", content)

    press(page, "Terminal")
    press(page, "Fork and open")
    expect(page.locator("#sandbox-header")).to_contain_text(f"Forked from{parent_id}")
    child_id = page.locator("h1").inner_text()
    run_in_terminal(page, "echo child$KEPT", "child42")

    press(page, "Pause")
    expect(state).to_have_text("paused")
    press(page, "Resume")
    expect(state).to_have_text("running")
    run_in_terminal(page, "echo resumed$KEPT", "resumed42")
    press(page, "Summary")
    expect(page.locator(".tree .member a")).to_have_text([parent_id, child_id])

    spared = api.post("/v2/sandboxes", json={"templateID": "tiny"}).json()["sandboxID"]
    go(page, "Sandboxes")
    page.get_by_label("Query", exact=True).fill("run=journey")
    page.keyboard.press("Enter")
    expect(page.locator(".bulk")).to_contain_text("All 2 matches")
    page.wait_for_load_state()
    press(page, "Kill")
    submit(page, "Kill 2 sandboxes")
    expect(page.locator("#job")).to_contain_text("2 done, 0 failed")
    assert [api.delete(f"/sandboxes/{each}").status_code for each in (parent_id, child_id, spared)] == [404, 404, 204]

    go(page, "API keys")
    page.wait_for_load_state()
    press(page, "New key")
    submit(page, "Create key", name="trainer")
    key = page.locator("#secret pre").inner_text()
    assert api.delete("/templates/tiny", headers={"X-API-Key": key}).status_code == 204
    press(page, "Done")

    wait_until(lambda: "tiny" in api.get("/usage/report?groupBy=template").text, 90, "the metered usage")
    go(page, "Density and cost")
    expect(page.locator("#verdict")).to_contain_text("until every node has a price")
    press(page, "Set prices")
    expect(page.get_by_text("What the nodes cost")).to_be_visible()
    page.wait_for_load_state()
    press(page, "Set price")
    submit(page, "Save", amount="720")
    expect(page.get_by_role("status").filter(has_text="720 USD")).to_be_visible()
    press(page, "Report")
    expect(page.locator("#total b")).to_have_text(re.compile(r"\$\d+\.\d+"))
    expect(page.locator("#split")).to_contain_text("tiny")
    expect(page.locator("#bills")).to_contain_text("E2B")
    expect(page.locator("#chart-providers .point")).to_have_count(7)
    api.delete("/prices/nodes/local").raise_for_status()


def test_the_list_updates_in_place_and_answers_to_keys(page, crew):
    first = crew.create(run="live")
    sign_in(page, crew, "member")
    page.goto(f"{crew.base}sandboxes?q=run=live")
    row = page.locator(f"#row-{first.sandbox_id}")
    for key in "jxp":
        page.keyboard.press(key)
    expect(page.locator("#panel")).to_contain_text(first.sandbox_id)
    first.pause()
    second = crew.create(run="live")
    expect(row).to_contain_text("paused")
    expect(page.locator(".chips .new")).to_have_text("1 new")
    expect(page.locator("[data-row]")).to_have_count(1)
    expect(row.get_by_role("checkbox")).to_be_checked()
    expect(row.get_by_role("link")).to_be_focused()

    press(page, "Kill")
    submit(page, "Kill 1 sandbox")
    expect(page.locator("#job")).to_contain_text("1 done")
    page.wait_for_load_state()
    page.keyboard.press("Control+k")
    page.keyboard.insert_text(second.sandbox_id)
    page.keyboard.press("Enter")
    expect(page.locator("#sandbox-state")).to_have_text("running")


def test_a_full_screen_program_follows_the_window_and_outlives_a_reload(page, crew):
    sign_in(page, crew, "member")
    page.goto(f"{crew.base}sandboxes/{crew.create().sandbox_id}/terminal")
    run_in_terminal(page, "echo before$((6 * 7))", "before42")
    run_in_terminal(page, "seq -f 'line %g.' 500 | less", "line 9.")
    screen, rows = page.locator(".xterm-rows"), page.locator(".xterm-rows > div")
    expect(screen).not_to_contain_text("before42")
    for height in (500, 900):
        before = rows.count()
        page.set_viewport_size({"width": 1000, "height": height})
        expect(rows).not_to_have_count(before)
        expect(rows).to_have_text([*(f"line {number}." for number in range(1, rows.count())), ":"])
    page.keyboard.press("q")
    expect(screen).to_contain_text("before42")
    expect(screen).not_to_contain_text("line 9.")

    run_in_terminal(page, "seq -f 'line %g.' 500 | less", "line 9.")
    page.reload()
    expect(screen).to_contain_text("line 9.")
    page.keyboard.press("ArrowDown")
    expect(rows.first).to_have_text("line 2.")
    page.keyboard.press("q")
    expect(screen).not_to_contain_text("line 9.")


def size_of_shell(page, mark):
    run_in_terminal(page, f"echo {mark}$(stty size)$(echo .)", re.compile(rf"{mark}\d+ \d+\."))
    return re.search(rf"{mark}(\d+ \d+)\.", page.locator(".xterm-rows").inner_text())[1]


def test_the_terminal_keeps_its_screen_and_takes_its_size_back(page, crew):
    sign_in(page, crew, "member")
    page.goto(f"{crew.base}sandboxes/{crew.create().sandbox_id}/terminal")
    screen, size = page.locator(".xterm-rows"), size_of_shell(page, "first")
    press(page, "Logs")
    expect(page.get_by_role("log")).to_be_visible()
    press(page, "Terminal")
    assert size_of_shell(page, "second") == size
    with page.expect_navigation():
        press(page, "Extend")
        submit(page, "Extend")
    assert size_of_shell(page, "third") == size
    assert [screen.inner_text().count(f"{mark}{size}.") for mark in ("first", "second")] == [1, 1]
    expect(screen).not_to_contain_text("aenv:")

    small = page.context.new_page()
    small.set_viewport_size({"width": 800, "height": 500})
    small.goto(page.url)
    assert size_of_shell(small, "small") != size
    assert size_of_shell(page, "beside") == size
    assert size_of_shell(small, "again") != size
    small.close()
    assert size_of_shell(page, "after") == size

    page.locator(".account summary").click()
    page.route("**/sign-out", lambda route: route.fulfill(status=303, headers={"Location": "/console/sign-in"}))
    with page.expect_navigation():
        page.get_by_role("button", name="Sign out").click()
    assert page.evaluate("sessionStorage.length") == 0


@pytest.mark.soak
def test_open_pages_follow_a_pause_and_a_resume(page, crew):
    sandbox = crew.create()
    one = f"{crew.base}sandboxes/{sandbox.sandbox_id}"
    sign_in(page, crew, "member")
    page.goto(f"{one}/terminal")
    run_in_terminal(page, "echo before$((6 * 7))", "before42")
    sandbox.pause()
    expect(page.locator("#connection")).to_have_text("waiting")
    files, terminal, listed = (page.context.new_page() for _ in range(3))
    files.goto(f"{one}/files?path=/etc")
    terminal.goto(f"{one}/terminal")
    listed.goto(f"{crew.base}sandboxes?q=id:{sandbox.sandbox_id}")
    listed.get_by_role("button", name=f"Preview {sandbox.sandbox_id}").click()
    expect(listed.locator("#panel header .state")).to_have_text("paused")
    expect(files.locator(".empty")).to_contain_text("paused")

    sandbox.connect()
    expect(files.get_by_role("link", name="passwd", exact=True)).to_be_visible()
    expect(terminal.locator("#connection")).to_have_text("connected")
    expect(listed.locator("#panel header .state")).to_have_text("running")
    run_in_terminal(page, "echo after$((6 * 7))", "after42")
    assert page.locator(".xterm-rows").inner_text().count("before42") == 1


@pytest.mark.soak
def test_the_list_and_its_buttons_follow_the_query(page, crew):
    leaves, joins = crew.create(run="follow"), crew.create(run="follow", other="yes")
    joins.pause()
    sign_in(page, crew, "member")
    page.goto(f"{crew.base}sandboxes?q=run=follow state:running")
    leaves.pause()
    joins.connect()
    expect(page.locator("[data-row] [data-main]")).to_have_text([joins.sandbox_id])

    page.get_by_label("Query", exact=True).fill("run=follow -other=*")
    expect(page.get_by_text("All that the new query matches")).to_be_visible()
    assert "other" in page.locator("[data-follows-query]").first.get_attribute("href")
    press(page, "Kill")
    expect(page.locator("dialog[open] td.mono")).to_have_text([leaves.sandbox_id])


@pytest.mark.soak
def test_a_dropped_folder_is_uploaded_and_leaving_meanwhile_is_questioned(page, crew, tmp_path):
    names = ['tree/a; "b"; %22\\.txt', "tree/deep/er/c"]
    for name in names:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(name)
    (tmp_path / "tree/empty").mkdir()
    sandbox, held = crew.create(), []
    sign_in(page, crew, "member")
    page.goto(f"{crew.base}sandboxes/{sandbox.sandbox_id}/files?path=/tmp")
    may_leave = "dispatchEvent(new Event('beforeunload', {cancelable: true}))"
    assert page.evaluate(may_leave)

    page.route("**/upload?*", lambda route: held.append(route), times=1)
    browser, dragged = page.context.new_cdp_session(page), {"items": [], "dragOperationsMask": 1}
    for step in ("dragEnter", "dragOver", "drop"):
        drag = {"type": step, "x": 700, "y": 500, "data": dragged | {"files": [str(tmp_path / "tree")]}}
        browser.send("Input.dispatchDragEvent", drag)
    wait_until(lambda: page.locator("#upload progress").is_visible() and held)
    assert not page.evaluate(may_leave)
    held[0].continue_()
    expect(page.locator("#upload-problem")).to_contain_text("Uploaded 2 of 2. tree/empty: An empty folder")
    assert [sandbox.files.read(f"/tmp/{name}") for name in names] == names
    assert page.evaluate(may_leave)


def test_markup_stays_text_and_axe_finds_nothing_serious(page, crew, axe_source, soak):
    sandbox = crew.create(**{MARKUP: MARKUP})
    sandbox.files.write(f"/tmp/{MARKUP}", MARKUP)
    snapshot_id = sandbox.create_snapshot().snapshot_id.partition(":")[0]
    crew.post("admin", "keys/new", name=MARKUP)
    one = f"sandboxes/{sandbox.sandbox_id}"
    sign_in(page, crew, "operator")

    page.goto(f"{crew.base}{one}/logs")
    sandbox.commands.run(f"true '{MARKUP}'")
    expect(page.get_by_role("log")).to_contain_text(MARKUP)
    assert page.locator("#injected").count() == 0

    with_markup = ["sandboxes", f"sandboxes?group=metadata.{MARKUP}", one, f"{one}/logs", "keys", "activity"]
    with_markup += [f"{one}/files?path=/tmp", f"{one}/files?path=/tmp/{MARKUP}"]
    others = [
        "",
        f"{one}/terminal",
        f"{one}/metrics",
        "templates",
        "new-template",
        "snapshots",
        "nodes",
        "cost",
        "team",
    ]
    others += [f"snapshots/{snapshot_id}", "cost/planner", "/console/sign-in"]
    problems = []
    for number, path in enumerate(with_markup + others):
        page.goto(path if path.startswith("/") else crew.base + path)
        if path in with_markup:
            expect(page.locator("main")).to_contain_text(MARKUP)
        assert page.locator("#injected").count() == 0
        problems += serious_problems(page, axe_source, *(SCHEMES if soak else [SCHEMES[number % 2]]))
    assert problems == []


def test_a_sandboxs_page_says_that_a_process_was_killed_for_memory(page, crew):
    sign_in(page, crew, "viewer")
    with crew.create() as sandbox:
        page.goto(f"{crew.base}sandboxes/{sandbox.sandbox_id}")
        expect(page.locator("#summary")).to_contain_text("Timeline")
        expect(page.locator("#memory-kills")).to_have_count(0)
        sandbox.commands.run("""python -c "a = [b'x' * (50 << 20) for _ in range(30)]"; true""")
        expect(page.locator("#memory-kills")).to_contain_text("1 process was killed with signal 9")
        press(page, "See the log")
        expect(page.get_by_role("log")).to_contain_text("Out of memory")
