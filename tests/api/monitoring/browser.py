"""Chromium, for the tests of the live page."""

import shutil
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect, sync_playwright

BROWSER = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
needs_browser = pytest.mark.skipif(not BROWSER, reason="needs Chromium")

# Playwright turns background networking off. This also leaves the browser no name to connect to.
LOOPBACK_ONLY = ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--no-proxy-server", "--disable-quic"]
expect.set_options(timeout=60_000)  # which only ends a test that would otherwise hang


@contextmanager
def running_browser():
    with sync_playwright() as playwright:
        launched = playwright.chromium.launch(executable_path=BROWSER, args=LOOPBACK_ONLY)
        try:
            yield launched
        finally:
            launched.close()
