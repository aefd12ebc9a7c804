"""The live page, in a real browser."""

import json
import re

import httpx
import pytest
from playwright.sync_api import expect

from shoal import SamplingParams
from tests.api.monitoring.browser import needs_browser, running_browser
from tests.processes import total, wait_for

pytestmark = needs_browser

MARKUP = "<img/src=x/onerror=document.title='hit'><b>&amp;</b>"
NOON_IN_2020 = 1_577_880_000  # 1 January, UTC
TIME = r"\d+:\d\d:\d\d"


@pytest.fixture(scope="module")
def browser():
    with running_browser() as launched:
        yield launched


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


def replace_state(page, server):
    """Returns the server's state, which the page is from now on given as the test changes it."""
    state = httpx.get(f"{server.url}/live/state").json()
    page.route("**/live/state", lambda route: route.fulfill(json=state))
    return state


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

    state = replace_state(page, server)
    [worker] = state["status"]["workers"]
    dead = worker | {"rank": 1, "state": "dead", "node": MARKUP, "weight_version": MARKUP}
    dead |= {"last_failure": MARKUP * 3, "last_failure_time": NOON_IN_2020}
    state["status"] |= {"model": MARKUP * 3, "workers": [worker, dead], "front_ends": [{"pid": 1, "node": MARKUP}]}
    state["why_not_ready"] = MARKUP
    state["recent"]["finished"][0] |= {"prompt_tokens": 131_072, "total_ms": 1_234_567, "time": NOON_IN_2020}
    expect(page.locator("#model")).to_have_text(MARKUP * 3)
    expect(page.locator('.worker[data-state="dead"] .alert')).to_contain_text(MARKUP)
    expect(page.locator("header")).to_contain_text("1 of 2 workers ready")
    assert page.locator("b, img[src^=x]").count() == 0
    assert page.evaluate("document.documentElement.scrollWidth") == 340  # and it fits a narrow window
    cut_off = "cells => cells.filter(c => c.scrollWidth > c.clientWidth || c.getBoundingClientRect().right > 340)"
    assert page.locator(":is(th, td):not(:first-child)").evaluate_all(f"{cut_off}.map(c => c.textContent)") == []


@pytest.mark.slow
def test_scales_an_upgrade_and_the_states_of_a_server(open_page, server):
    page = open_page(timezone_id="Asia/Tokyo")
    state = replace_state(page, server)
    status, recent = state["status"], state["recent"]
    [worker] = status["workers"]
    leaving = worker | {"state": "draining", "stale": True, "restarts": 2}
    leaving |= {"last_failure": "epoch 1: it froze", "last_failure_time": NOON_IN_2020}
    status["workers"] = [leaving, worker | {"rank": 1, "epoch": 3, "restarts": 0, "weight_version": "v2"}]
    status["roll"] = {"state": "rolling", "done": 1, "total": 2}
    status["front_ends"] = [{"pid": 7, "node": "a"}, {"pid": 8, "node": "b"}]
    recent["generated_tokens"] = [100] * 120
    recent["first_token_ms"]["history"] = [None] * 118 + [500, 1500]
    expect(page.locator("#roll")).to_have_text("A rolling upgrade is under way: 1 of 2 workers done.")
    expect(page.locator(".worker .badge")).to_have_text(["draining", "ready"])
    expect(page.locator("#front-ends")).to_have_text("2 front ends: pid 7 on a, pid 8 on b")
    expect(page.locator('[data-text="details"]')).to_have_text([re.compile("2 restarts$"), re.compile("weights v2$")])
    expect(page.locator(".worker").first).to_contain_text("Last failed at Jan 1 21:00:00: it froze.")
    expect(page.locator("#throughput .graph span")).to_have_text(["100/s", "0", "2 min ago", "now"])
    expect(page.locator('#first-token [data-text="top"]')).to_have_text("2 s")
    expect(page.locator("#first-token .line")).to_have_attribute("d", re.compile(r",36\.0 240\.0,12\.0$"))

    status |= {"roll": None, "paused": True, "open_requests": 3}
    expect(page.locator("#problem")).to_have_text("The engine is paused. 3 requests are waiting.")
    expect(page.locator("#roll")).to_be_hidden()
    status["paused"], state["why_not_ready"] = False, "this server is shutting down"
    expect(page.locator("#problem")).to_have_text("Not ready: this server is shutting down. 3 requests are still open.")
    expect(page.locator("#link")).to_have_text("not ready")
    page.route("**/live/state", lambda route: route.fulfill(status=503, json={"error": {"message": "it restarts"}}))
    expect(page.locator("#problem")).to_contain_text("The server has no status: it restarts. These figures are from")


@pytest.mark.slow
def test_stopping_a_refusal_and_a_lost_server(open_page, client):
    page = open_page()
    page.get_by_label("Tokens").fill("5000")
    send(page, "Hi")
    expect(page.locator("#failure")).to_have_text(re.compile("^The server refused .* exceed the limit of 2048"))
    expect(page.locator("#outcome")).to_have_text(re.compile(f"^Failed at {TIME}"))
    page.get_by_label("Tokens").fill("50")
    assert page.locator("#failure").is_hidden()

    served = total(client, "requests_served")
    send(page, "Hi", ignore_eos=True, n=64, max_tokens=2000)
    expect(page.locator("#output")).to_be_visible()
    expect(page.get_by_role("button", name="Send")).to_be_focused()
    page.get_by_role("button", name="Stop").dblclick(delay=100)
    expect(page.locator("#outcome")).to_have_text("Stopped")
    expect(page.get_by_role("button", name="Stop")).to_be_focused()
    wait_for(lambda: not total(client, "running"))
    assert total(client, "requests_served") < served + 64
    expect(page.locator('tbody [data-text="reason"]').last).to_have_text("abort")
    expect(page.locator('tbody [data-text="time"]').last).to_have_text(re.compile(TIME))
    assert sum(url.endswith("completions") for url in page.loaded) == 2

    page.route("**/*", lambda route: route.abort())
    expect(page.locator("#link")).to_have_text("offline")
    expect(page.locator("#problem")).to_have_text(re.compile(f"^The server does not answer. These .* from {TIME}"))
    page.get_by_role("button", name="Send").dblclick(delay=100)
    expect(page.locator("#failure")).to_have_text("The server could not be reached.")
    page.unroute("**/*")
    expect(page.locator("#problem")).to_be_hidden()
    expect(page.locator("#failure")).to_be_hidden()
    assert sum(url.endswith("completions") for url in page.loaded) == 3
