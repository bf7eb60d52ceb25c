"""Opens reports of real runs in headless Chromium."""

import shutil

import pytest
from helpers import crosscheck, require
from playwright.sync_api import sync_playwright

pytestmark = pytest.mark.slow

RUN = ("--model", "rwkv4-tiny", "--device", "cpu", "--dtype", "fp16", "--tokens", "3", "--repro-seconds", "0")
PROMPT = "<img src=x onerror=alert(1)>"
FLAGS = (
    "--disable-gpu --disable-quic --disable-background-networking --disable-component-update --disable-sync"
)


@pytest.fixture(scope="module")
def browser():
    program = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    require(program, "Chromium is not on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=FLAGS.split())


@pytest.mark.parametrize(
    ("command", "headline", "pictures"),
    [
        ("run --out out", "The run passed", 8),
        ("run --out out --fault projection-gain", "The run failed", 8),
        ("run --out out --fault abort", "The run failed", 0),
        ("nightly --history out --fault projection-gain", "1 newly failing", 2),
    ],
    ids=["passing", "failing", "crashed", "nightly"],
)
def test_a_page_works_offline_on_a_phone_and_in_the_dark(browser, tmp_path, command, headline, pictures):
    crosscheck(*command.split(), *RUN, "--prompt", PROMPT, cwd=tmp_path)
    # Moved away from its folder, as an attachment is.
    address = (tmp_path / "out" / "index.html").rename(tmp_path / "alone.html").as_uri()
    brightness = {}
    for width, scheme in ((1200, "light"), (360, "dark")):
        page = browser.new_page(viewport={"width": width, "height": 740}, color_scheme=scheme)
        trouble, requests = [], []
        for event in ("console", "pageerror", "dialog", "requestfailed"):
            page.on(event, lambda problem, log=trouble: log.append(problem))
        page.on("request", lambda request, log=requests: log.append(request.url))
        page.goto(address, wait_until="networkidle")

        assert trouble == []
        assert [url for url in requests if not url.startswith("data:")] == [address]
        assert headline in page.inner_text("h1")
        assert page.locator(".matrix").bounding_box()["y"] < 740
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        assert page.locator("svg:visible").count() == pictures
        if "abort" in command:
            assert "failed assertion" in page.inner_text("pre")
        elif "run" in command:
            assert PROMPT in page.inner_text("body")
        for name, selector, style in (("page", "body", "backgroundColor"), ("ink", "svg text", "fill")):
            for colour in page.eval_on_selector_all(
                selector, f"all => all.map(e => getComputedStyle(e).{style})"
            )[:1]:
                brightness[scheme, name] = int(colour.removeprefix("rgb(").split(",")[0])
        page.close()
    assert brightness["dark", "page"] < 64 < 192 < brightness["light", "page"]
    if pictures:
        assert brightness["light", "ink"] < 64 < 192 < brightness["dark", "ink"]
