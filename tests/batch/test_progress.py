"""The summary's token counts, from the real responses of every route that a row may name."""

import asyncio

import pytest

from shoal.api.routes import prepare_request
from shoal.batch.progress import BatchSummary, Progress
from tests.api.scripted import scripted_frontend
from tests.api.scripted_server import BODIES


@pytest.mark.parametrize("url", BODIES)
def test_the_summary_reads_each_apis_usage(tiny, url):
    async def ask():
        handler = await prepare_request(frontend, url, BODIES[url])
        return handler.prompt_token_ids[0], await handler.full_response()

    frontend, summary = scripted_frontend(tiny), BatchSummary(1, 0, 0, 0)
    frontend.supervisor.script = "Hi"
    prompt, response = asyncio.run(ask())
    Progress(summary).succeeded(response["usage"])
    assert (summary.prompt_tokens, summary.cached_tokens, summary.completion_tokens) == (len(prompt), 0, 3)
