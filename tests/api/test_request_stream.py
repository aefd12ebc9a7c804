"""Backpressure, and the isolation of one request's fault."""

import asyncio
from unittest.mock import Mock

import pytest

from shoal import GenerationError, SamplingParams
from shoal.api.monitoring.metrics import Metrics
from shoal.api.output_processor import OutputProcessor
from shoal.api.request_stream import RequestStream
from shoal.api.text.detokenizer import Detokenizer
from shoal.api.text.parsers import OutputParser
from shoal.request import Output, Request
from tests.api.scripted import chat_response


def test_a_slow_readers_buffer_is_counted_in_tokens_however_they_were_merged():
    async def scenario():
        tracker, request = Mock(), Request("r", [1], SamplingParams(), 5000, [], 0)
        choices = [OutputProcessor(index, request, Detokenizer(None, []), OutputParser()) for index in range(2)]
        deltas = RequestStream(tracker, Metrics("m"), choices).deltas()
        first = asyncio.ensure_future(anext(deltas))
        await asyncio.sleep(0)
        receive = tracker.submit.call_args.args[1]
        receive(Output("", 0, [7] * 2000, 0))
        await first
        for paused in (0, 0, 2):
            receive(Output("", 0, [7] * 300, 0))
            assert tracker.pause.call_count == paused

    asyncio.run(scenario())


def test_a_fault_in_output_processing_fails_only_that_request(frontend, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(GenerationError, match="ZeroDivisionError"):
        patch.setattr("shoal.api.text.detokenizer.Detokenizer.flush", lambda _: 1 / 0)
        chat_response(frontend, "a")
    assert chat_response(frontend, "a")[1] == "a"
