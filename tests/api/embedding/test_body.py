"""The fields of /v1/embeddings."""

import asyncio

import pytest

from shoal import PoolingParams, RequestError
from shoal.api.openai.embeddings import EmbeddingBody, EmbeddingHandler
from shoal.api.routes import prepare_request


def test_hints_and_neutral_values_change_nothing():
    body = {"input": "a", "user": "u", "embed_dtype": "float32", "endianness": "native", "truncation_side": "right"}
    assert EmbeddingBody.read(body).params() == PoolingParams()
    assert EmbeddingBody.read(body | {"use_activation": False}).params() == PoolingParams(normalize=False)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ({"embed_dtype": "float16"}, "embed_dtype is not supported"),
        ({"endianness": "big"}, "endianness is not supported"),
        ({"encoding_fromat": "float"}, "did you mean encoding_format"),
        ({"input": [True]}, "input 0: it must be text"),
        ({"input": [{}]}, "input 0: it must be text"),
    ],
)
def test_a_bad_field_is_named(frontend, body, message):
    with pytest.raises(RequestError, match=message):
        asyncio.run(prepare_request(frontend, "/v1/embeddings", {"input": "a"} | body))


def test_too_many_inputs_are_refused_before_admission(frontend):
    with pytest.raises(RequestError, match="2049 inputs"):
        EmbeddingHandler(frontend, {"input": ["a"] * 2049})
