"""A server whose model runs on transformers' code, with default limits that had to be lowered."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from shoal import Client, SamplingParams
from tests.cluster.supervision.streams import holding, with_faults, workers
from tests.models import save_model
from tests.processes import Server, progress, wait_for


@pytest.mark.slow
def test_the_status_names_the_implementation_and_an_answer_survives_its_worker(tmp_path):
    save_model(tmp_path, "cohere2")
    params = SamplingParams(max_tokens=30, temperature=0, ignore_eos=True)
    with (
        Server(tmp_path, "--workers", 2, "--kv-max-tokens", 1024, env=with_faults()) as server,
        Client(server.address) as client,
        ThreadPoolExecutor(1) as thread,
    ):
        described = {(x["model_impl"], x["exact"], x["max_num_seqs"]) for x in workers(client).values()}
        assert described == {("transformers", False, 64)}
        assert "lowered to fit: max_model_len from 2,048 to 1,024; runs on transformers' model code" in server.log
        expected = client.generate("abba" * 9, params)
        before = progress(client)
        with holding(15) as salt:
            answer = thread.submit(client.generate, "abba" * 9, replace(params, cache_salt=salt))
            wait_for(lambda: progress(client) >= before + 15)
            os.kill(max(workers(client).values(), key=lambda worker: worker["running"])["pid"], signal.SIGKILL)
            wait_for(lambda: client.status()["failovers"] == 1)
        assert answer.result().choices == expected.choices
