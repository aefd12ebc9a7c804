"""Embeddings on every interface, across a failover, and beside sentence-transformers on real weights."""

import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import openai
import pytest

from shoal import Engine, PoolingParams, RequestError
from tests.embedding_models import save_encoder, save_pooling
from tests.models import save_model
from tests.processes import fresh_status, shoal, wait_for

TEXTS = ["A shoal of fish", "", "Ünïcode 鱼", "The tide turns twice a day. " * 5]


def test_http_and_grpc_give_a_decoder_the_same_bits(server, client):
    result = client.embed(TEXTS)
    assert result.vectors.dtype == np.float32
    np.testing.assert_allclose(np.linalg.norm(result.vectors, axis=1), 1, atol=1e-6)
    assert result.usage.prompt_tokens == sum(len(text.encode()) + 1 for text in TEXTS)
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none") as sdk:
        for options in ({}, {"encoding_format": "float"}):  # by default the SDK asks for base64, and decodes it
            response = sdk.embeddings.create(model="tiny", input=TEXTS, **options)
            assert [each.embedding for each in response.data] == result.vectors.tolist()
            assert response.usage.total_tokens == result.usage.prompt_tokens
        short = sdk.embeddings.create(model="tiny", input=client.tokenize(TEXTS[0]), dimensions=5).data[0].embedding
    np.testing.assert_allclose(short, result.vectors[0, :5] / np.linalg.norm(result.vectors[0, :5]), atol=1e-6)
    again = client.embed(TEXTS[3])
    assert again.usage.cached_tokens > 100
    assert (again.vectors == result.vectors[3:]).all()


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ({}, "input"),
        ({"input": 5}, "input must be"),
        ({"input": []}, "0 inputs"),
        ({"input": ["a", 5]}, "input 1"),
        ({"input": "a", "dimensions": 97}, "have 96"),
        ({"input": "a", "dimension": 3}, "did you mean dimensions"),
        ({"input": "a", "encoding_format": "hex"}, "encoding_format"),
    ],
)
def test_a_bad_body_gets_400(server, body, message):
    response = httpx.post(f"{server.url}/v1/embeddings", json=body)
    assert response.status_code == 400
    assert message in response.json()["error"]["message"]


def test_an_error_numbers_the_input_within_the_whole_call(client):
    with pytest.raises(RequestError, match=r"^input 130: it is empty"):
        client.embed([[5]] * 130 + [[]])


@pytest.fixture
def encoder(tmp_path):
    save_encoder(folder := tmp_path / "encoder")
    save_pooling(folder, {"pooling_mode_mean_tokens": True})
    return folder


@pytest.mark.slow
@pytest.mark.sets_speculation
def test_an_encoder_survives_a_killed_worker_and_a_batch_file_agrees(shared_ray, encoder, tmp_path):
    texts = [f"{index} {TEXTS[index % 4]}" for index in range(40)]
    with Engine(encoder, workers=2) as engine, ThreadPoolExecutor(1) as thread:
        with pytest.raises(RequestError, match="embedding model, which cannot generate"):
            engine.generate("Hello")
        expected = engine.embed(texts).vectors
        workers = fresh_status(engine)["workers"]
        assert all(worker["requests_served"] for worker in workers)
        os.kill(workers[0]["pid"], signal.SIGSTOP)
        pending = thread.submit(engine.embed, texts)
        wait_for(lambda: engine.status()["workers"][1]["requests_served"] > workers[1]["requests_served"])
        os.kill(workers[0]["pid"], signal.SIGKILL)
        assert (pending.result().vectors == expected).all()
        status = fresh_status(engine)
        assert status["failovers"] > 0
        assert status["controller"]["epoch"] == status["workers"][1]["predicted_cached_tokens"] == 0

    source, target = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    source.write_text(json.dumps({"custom_id": "a", "url": "/v1/embeddings", "body": {"input": texts}}))
    result = shoal("batch", encoder, "-i", source, "-o", target)
    assert result.returncode == 0, result.stderr
    assert [
        each["embedding"] for each in json.loads(target.read_text())["response"]["body"]["data"]
    ] == expected.tolist()


@pytest.mark.slow
@pytest.mark.sets_speculation
def test_real_weights_equal_sentence_transformers(shared_ray):
    from sentence_transformers import SentenceTransformer

    from shoal.worker.loading.checkpoint import Checkpoint

    folder = Checkpoint.pin("sentence-transformers/all-MiniLM-L6-v2", None).weight_files()[0].parent
    texts = [*TEXTS, "  Spaces and CAPITALS\n", "This one is longer than the model was trained for. " * 40]
    with Engine(folder) as engine:
        with pytest.raises(RequestError, match=r"input 5: .* is 256 tokens"):
            engine.embed(texts)
        vectors = engine.embed(texts, PoolingParams(truncate_prompt_tokens=-1)).vectors
    np.testing.assert_allclose(vectors, SentenceTransformer(str(folder), device="cpu").encode(texts), atol=2e-6)


@pytest.mark.slow
@pytest.mark.parametrize(("mode", "include_prompt"), [("lasttoken", True), ("mean_sqrt_len_tokens", False)])
def test_a_decoder_saved_by_sentence_transformers_equals_it(shared_ray, tmp_path, mode, include_prompt):
    from sentence_transformers import SentenceTransformer

    save_model(tmp_path / "old", "qwen3", tie_word_embeddings=False)
    pooling = {"word_embedding_dimension": 96, "pooling_mode": mode, "include_prompt": include_prompt}
    save_pooling(tmp_path / "old", pooling, ("Transformer", "Pooling"))
    peer = SentenceTransformer(str(tmp_path / "old"), device="cpu", prompts={"query": "Find: "})
    peer.tokenizer.pad_token = "</s>"
    peer.save(str(tmp_path / "new"), create_model_card=False)  # without the LM head
    with Engine(tmp_path / "new") as engine:
        vectors = engine.embed(TEXTS[2:], PoolingParams(prompt_name="query")).vectors
        with pytest.raises(RequestError, match="cannot generate"):
            engine.generate("Hello")
    np.testing.assert_allclose(vectors, peer.encode(TEXTS[2:], prompt_name="query"), atol=1e-3, rtol=1e-4)
