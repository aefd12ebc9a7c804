"""The pooling files of a checkpoint, and the requests that its inputs become."""

import pytest

from shoal import ConfigError, PoolingParams, RequestError
from shoal.api.embedding.inputs import EmbeddingInputProcessor
from shoal.api.embedding.pooling_config import PoolingConfig
from shoal.api.text.tokenizer import ModelTokenizer, TokenizerFiles
from shoal.errors import ContextLengthError
from tests.embedding_models import save_pooling
from tests.models import BOS, VOCABULARY


@pytest.mark.parametrize(
    ("pooling", "mode"),
    [
        ({"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}, "cls"),
        ({"pooling_mode_mean_tokens": True}, "mean"),
        ({"pooling_mode_lasttoken": True}, "lasttoken"),
        ({"pooling_mode_mean_sqrt_len_tokens": True}, "mean_sqrt_len_tokens"),
        ({"pooling_mode": "cls"}, "cls"),
        ({"pooling_mode": ["mean"]}, "mean"),
    ],
)
def test_both_spellings_of_a_mode_are_read(tmp_path, pooling, mode):
    save_pooling(tmp_path, pooling, ("Transformer", "Pooling"), sentence_bert_config={"max_seq_length": 9})
    assert PoolingConfig.read(tmp_path) == PoolingConfig(mode=mode, normalize=False, max_tokens=9)


def test_a_byte_order_mark_changes_nothing(tmp_path):
    save_pooling(tmp_path, {"pooling_mode": "mean"})
    clean = PoolingConfig.read(tmp_path)
    for path in tmp_path.rglob("*.json"):
        path.write_text(path.read_text() + "\r\n", encoding="utf-8-sig")
    assert PoolingConfig.read(tmp_path) == clean == PoolingConfig(mode="mean", normalize=True)


@pytest.mark.parametrize(
    ("pooling", "modules", "message"),
    [
        ({"pooling_mode_max_tokens": True}, ("Transformer", "Pooling"), "is max, but"),
        ({"pooling_mode": ["cls", "mean"]}, ("Transformer", "Pooling"), "is cls with mean"),
        ({"pooling_mode": "cls"}, ("Transformer", "Pooling", "Dense", "Normalize"), "lists .*Dense"),
    ],
)
def test_other_pooling_is_refused_by_name(tmp_path, pooling, modules, message):
    save_pooling(tmp_path, pooling, modules)
    with pytest.raises(ConfigError, match=message):
        PoolingConfig.read(tmp_path)


@pytest.fixture(scope="module")
def process(tiny):
    tokenizer = ModelTokenizer(TokenizerFiles.read(tiny), VOCABULARY, [])

    def process(inputs, config=(), **params):
        config = PoolingConfig(**{"mode": "mean", "normalize": True, **dict(config)})
        requests = EmbeddingInputProcessor(tokenizer, config, 8).process(inputs, PoolingParams(**params), "id")
        return [(request.prompt, request.pooled) for request in requests]

    return process


def test_prompts_case_and_truncation(process):
    assert process(["Ab", [3, 4]], {"lower_case": True}) == [([BOS, *b"ab"], (0, 3)), ([3, 4], (0, 2))]
    assert process(["Ab"], {"mode": "cls"}, add_special_tokens=False) == [([*b"Ab"], (0, 1))]
    assert process(["x" * 10**6], truncate_prompt_tokens=-1) == [([BOS, *b"x" * 7], (0, 8))]
    assert process(["abcdef"], {"mode": "lasttoken"}, truncate_prompt_tokens=3) == [([BOS, *b"ab"], (2, 3))]
    prompts = {"prompts": {"query": "q:", "document": "d:"}, "default_prompt_name": "document"}
    assert process(["a"], prompts) == [([BOS, *b"d:a"], (0, 4))]
    assert process(["a"], prompts | {"pools_prompt": False}, prompt_name="query") == [([BOS, *b"q:a"], (3, 4))]


@pytest.mark.parametrize(
    ("inputs", "params", "message"),
    [
        ([], {}, "there are 0 inputs"),
        (["a"] * 2049, {}, "from 1 to 2048"),
        (["a", []], {}, "input 1: it is empty"),
        (["a", [VOCABULARY]], {}, "input 1: .*259"),
        ([None], {}, "input 0: it must be text"),
        ([[{"role": "user"}]], {}, "input 0: it must be text"),
        (["\ud800"], {}, "input 0: .* not valid Unicode"),
        (["a"], {"prompt_name": "query"}, "this model has no prompts"),
    ],
)
def test_a_bad_input_is_named(process, inputs, params, message):
    with pytest.raises(RequestError, match=message):
        process(inputs, **params)


def test_a_long_input_is_refused_and_not_cut_in_silence(process):
    with pytest.raises(ContextLengthError, match=r"input 0: it has 9 tokens.*truncate_prompt_tokens"):
        process(["12345678"])
