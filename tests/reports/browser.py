"""Open a page in a real browser."""

import shutil
from dataclasses import dataclass
from pathlib import Path

import pytest

_NO_BACKGROUND_NETWORK = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
    "--disable-gpu",
    "--no-first-run",
]


@dataclass
class Visit:
    errors: list[str]  # from the console, and uncaught ones
    requests: list[str]  # for anything but the page itself and data inside it
    text: str
    images: int
    broken_images: int
    scrolls_sideways: bool


def visit(path: Path, *, width: int = 1200, screenshot: Path | None = None) -> Visit:
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if not chromium:
        pytest.skip("Chromium is not on PATH")
    api = pytest.importorskip("playwright.sync_api", reason="playwright is not installed")
    address, errors, requests = path.resolve().as_uri(), [], []
    with api.sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=_NO_BACKGROUND_NETWORK)
        page = browser.new_page(viewport={"width": width, "height": 900}, offline=True)
        page.on("console", lambda m: errors.append(m.text) if m.type == "error" else None)
        page.on("pageerror", lambda error: errors.append(str(error)))
        page.on("request", lambda request: requests.append(request.url))
        page.goto(address, timeout=120_000)
        if screenshot:
            page.screenshot(path=screenshot, full_page=True, timeout=120_000)
        widths = page.evaluate("[...document.images].map(image => image.naturalWidth)")
        seen = Visit(
            errors=errors,
            requests=[url for url in requests if url != address and not url.startswith("data:")],
            text=page.inner_text("body"),
            images=len(widths),
            broken_images=widths.count(0),
            scrolls_sideways=page.evaluate("document.documentElement.scrollWidth > innerWidth"),
        )
        browser.close()
    return seen
