import shutil

import pytest

from benchmarks.after_training import browser


@pytest.fixture
def needs_chromium(request):
    if not shutil.which("chromium") or request.config.getoption("--quick"):
        pytest.skip("Chromium is not installed, or --quick starts no process")


@pytest.fixture
def open_page(needs_chromium):
    """Opens a file. No page may raise an error, break its own security policy or ask for anything."""
    problems = []
    with browser() as chromium:
        context = chromium.new_context()

        def opened(path, width=1300):
            page = context.new_page()
            page.set_viewport_size({"width": width, "height": 900})
            page.set_default_timeout(20_000)
            page.on("pageerror", problems.append)
            page.on("dialog", problems.append)
            page.on("console", lambda message: message.type == "error" and problems.append(message.text))
            page.on("request", lambda asked: asked.url.startswith(("data:", path.as_uri())) or problems.append(asked))
            page.goto(path.as_uri())
            return page

        yield opened
    assert not problems
