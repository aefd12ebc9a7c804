"""A request is paused while its reader is too far behind."""

import asyncio
from unittest.mock import Mock

from shoal.api.generation import Generation
from shoal.api.results import Choice
from shoal.request import Output
from tests.worker.driver import request


def test_a_slow_readers_buffer_is_counted_in_tokens_however_they_were_merged():
    async def scene():
        supervisor, answer = Mock(), Mock(request=request([1]), add=lambda output: Choice(0, token_ids=output.tokens))
        pieces = Generation(supervisor, Mock(), [answer, answer]).pieces()
        first = asyncio.ensure_future(anext(pieces))
        await asyncio.sleep(0)
        receive = supervisor.submit.call_args.args[1]
        receive(Output("", 0, [7] * 2000, 0))
        await first
        for paused in (0, 0, 2):
            receive(Output("", 0, [7] * 300, 0))
            assert supervisor.pause.call_count == paused

    asyncio.run(scene())
