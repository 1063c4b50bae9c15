"""Headless Chromium, offline."""

import os
import shutil
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
from playwright.sync_api import sync_playwright

_QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


@contextmanager
def opened(path):
    """Yields the `page`, the `requests` that it made for anything but itself, and its `errors`."""
    binary = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if binary is None:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("chromium is not installed")
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=binary, args=_QUIET) as browser:
        page = browser.new_page(offline=True, viewport={"width": 1080, "height": 900})
        seen = SimpleNamespace(page=page, requests=[], errors=[])
        page.on("request", lambda request: request.url == path.as_uri() or seen.requests.append(request.url))
        page.on("pageerror", lambda error: seen.errors.append(str(error)))
        page.on("console", lambda message: message.type != "error" or seen.errors.append(message.text))
        page.goto(path.as_uri())
        yield seen
