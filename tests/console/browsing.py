"""Using the console in Chromium."""

from playwright.sync_api import expect

SCHEMES = ("light", "dark")


def press(page, name):
    within = page.locator("dialog[open]")
    within = within if within.count() else page.locator("main")
    within.locator("a, button").get_by_text(name, exact=True).first.click()


def submit(page, button, **fields):
    form = page.locator("dialog[open] form, body.entry form")
    expect(form).to_be_visible()
    for name, value in fields.items():
        form.locator(f"[name={name}]").fill(value)
    form.get_by_role("button", name=button).click()


def go(page, name):
    page.get_by_role("navigation", name="Pages", exact=True).get_by_role("link", name=name).click()
    expect(page.locator("h1")).to_contain_text(name)


def sign_in(page, crew, who):
    cookie = {"name": "aenv_session", "value": crew.sessions[who], "domain": "127.0.0.1", "path": "/console"}
    page.context.add_cookies([cookie])


def run_in_terminal(page, command, output):
    expect(page.locator("#connection")).to_have_text("connected")
    page.keyboard.insert_text(command)
    page.keyboard.press("Enter")
    expect(page.locator(".xterm-rows")).to_contain_text(output)


def serious_problems(page, axe_source, *schemes):
    """What axe-core finds on the page as it stands."""
    page.evaluate(axe_source)
    problems = []
    for scheme in schemes:
        page.emulate_media(color_scheme=scheme)
        found = page.evaluate("axe.run({resultTypes: ['violations']})")["violations"]
        serious = [each for each in found if each["impact"] in ("serious", "critical")]
        problems += [(page.url, scheme, each["id"], each["nodes"][0]["html"][:200]) for each in serious]
    return problems
