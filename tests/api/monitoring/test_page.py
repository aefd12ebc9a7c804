"""The live page, in a real browser."""

import json
import re
import shutil

import httpx
import pytest
from playwright.sync_api import expect, sync_playwright

from shoal import SamplingParams
from tests.processes import total, wait_for

BROWSER = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
pytestmark = pytest.mark.skipif(not BROWSER, reason="needs Chromium")

MARKUP = "<img/src=x/onerror=document.title='hit'><b>&amp;</b>"
# Playwright iterations background networking off. This also leaves the browser no name to connect to.
LOOPBACK_ONLY = ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--no-proxy-server", "--disable-quic"]
expect.set_options(timeout=60_000)  # which only ends a test that would otherwise hang


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        launched = playwright.chromium.launch(executable_path=BROWSER, args=LOOPBACK_ONLY)
        yield launched
        launched.close()


@pytest.fixture
def open_page(browser, server, client):
    errors = []

    def open_page(**options):
        page = browser.new_page(**options)
        page.on("pageerror", lambda error: errors.append(error))
        page.set_default_timeout(60_000)
        page.console, page.loaded = [], []
        page.on("console", lambda message: page.console.append(message.text))
        page.on("request", lambda request: page.loaded.append(request.url))
        page.route(
            "**/completions", lambda to: to.continue_(post_data=json.dumps(to.request.post_data_json | page.fields))
        )
        page.goto(server.url)
        expect(page.locator("#link")).to_have_text("live")
        return page

    yield open_page
    for context in browser.contexts:
        context.close()
    assert not errors


def send(page, prompt, **fields):
    """`fields` are added to the request on its way."""
    page.fields = fields
    page.get_by_label("Try a prompt").fill(prompt)
    page.get_by_role("button", name="Send").click()


def test_a_prompt_is_answered_and_the_figures_follow(open_page, server, client):
    page = open_page()
    expect(page.locator("#model")).to_have_text("tiny")
    page.get_by_label("Tokens").fill("20")
    page.get_by_label("Temperature").fill("0")
    params = SamplingParams(max_tokens=20, temperature=0, ignore_eos=True)
    for chat, prompt in ((True, [{"role": "user", "content": "Hi"}]), (False, "Hi")):
        expected = client.generate(prompt, params)
        length = expected.usage.prompt_tokens
        page.get_by_label("Chat").set_checked(chat)
        send(page, "Hi", ignore_eos=True)
        expect(page.locator("#outcome")).to_have_text(re.compile(f"^20 tokens.* {length - 1} of {length} cached"))
        assert page.locator("#answer").text_content() == expected.text != ""

    newest = page.locator("tbody tr").first.locator("td")
    expect(newest.first).to_contain_text(page.locator("#request-id").text_content())
    assert newest.all_text_contents()[1:4] == [str(length), str(length - 1), "20"]
    expect(page.locator('.worker [data-text="served"]')).to_have_text(f"{total(client, 'requests_served'):,}")
    expect(page.locator('.worker [data-text="device"]')).to_have_text("0 / 512 blocks in use")
    for tile in ("#hit-rate", "#first-token", "#inter-token"):
        expect(page.locator(f"{tile} .figure")).to_have_text(re.compile(r"\d"))
        expect(page.locator(f"{tile} .line")).to_have_attribute("d", re.compile(r"^M[\d., L]+$"))
    assert page.console == []  # where a breach of the policy would be reported
    assert all(url.startswith(f"{server.url}/") for url in page.loaded)
    with pytest.raises(Exception, match="TrustedHTML"):
        page.evaluate("document.body.innerHTML = '<b>'")


@pytest.mark.slow
def test_markup_stays_text_even_without_the_policy(open_page, server):
    page = open_page(bypass_csp=True, viewport={"width": 340, "height": 700})
    send(page, "Hi", structured_outputs={"choice": [MARKUP]}, request_id=MARKUP)
    expect(page.locator("#answer")).to_have_text(MARKUP)
    expect(page.locator("#request-id")).to_contain_text(MARKUP)
    expect(page.locator("tbody td").first).to_contain_text(MARKUP)
    send(page, "Hi", model=MARKUP)
    expect(page.locator("#failure")).to_contain_text(MARKUP)

    state = httpx.get(f"{server.url}/live/state").json()
    [worker] = state["status"]["workers"]
    dead = worker | {"rank": 1, "state": "dead", "epoch": 2, "last_failure": MARKUP * 3, "node": MARKUP}
    state["status"] |= {"model": MARKUP * 3, "workers": [worker, dead]}
    page.route("**/live/state", lambda route: route.fulfill(json=state))
    expect(page.locator("#model")).to_have_text(MARKUP * 3)
    expect(page.locator('.worker[data-state="dead"] .alert')).to_contain_text(MARKUP)
    expect(page.locator("header")).to_contain_text("1 of 2 workers ready")
    assert page.locator("b, img[src^=x]").count() == 0
    assert page.evaluate("document.documentElement.scrollWidth") == 340  # and it fits a narrow window


@pytest.mark.slow
def test_stopping_a_refusal_and_a_lost_server(open_page, client):
    page = open_page()
    page.get_by_label("Tokens").fill("5000")
    send(page, "Hi")
    expect(page.locator("#failure")).to_contain_text("exceed the limit of 2048")

    served = total(client, "requests_served")
    send(page, "Hi", ignore_eos=True, n=64, max_tokens=2000)
    expect(page.locator("#output")).to_be_visible()
    expect(page.locator("#failure")).to_be_hidden()
    page.get_by_role("button", name="Stop").click()
    expect(page.locator("#outcome")).to_have_text("Stopped")
    wait_for(lambda: not total(client, "running"))
    assert total(client, "requests_served") < served + 64
    expect(page.locator("tbody td").last).to_have_text("abort")

    page.route("**/live/state", lambda route: route.abort())
    expect(page.locator("#link")).to_have_text("offline")
    expect(page.locator("#problem")).to_contain_text("does not answer")
    page.unroute("**/live/state")
    expect(page.locator("#problem")).to_be_hidden()
