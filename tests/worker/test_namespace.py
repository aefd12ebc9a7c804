"""The root of the block hashes, by which stored blocks are found: a change to it orphans every user's disk cache."""

import json

import pytest

from tests.worker.driver import Driver

SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 2}
SIZES |= {"vocab_size": 64, "intermediate_size": 32, "max_position_embeddings": 128}
HYBRID = {"layer_types": ["linear_attention", "full_attention"], "num_experts": 2, "num_experts_per_tok": 1}


@pytest.mark.parametrize(
    ("config", "namespace"),
    [
        ({"model_type": "llama"}, "34f30c1a5b938ddb650863b6d2272c3113cbf75016275aeec8f81d0329bb33ee"),
        ({"model_type": "qwen3_next", **HYBRID}, "fc9bd80ffddacdf99b77bca067b28c9419e34498fa1034b6c2b558211dca400d"),
    ],
    ids=["attention", "recurrent state"],
)
def test_the_namespace_is_that_of_the_first_release(tmp_path, config, namespace):
    """A new field of a cache spec must stay out of the hash while it has its default."""
    (tmp_path / "config.json").write_text(json.dumps(SIZES | config | {"dtype": "float32"}))
    assert Driver(tmp_path, load_format="dummy", kv_max_tokens=256, max_num_seqs=2).worker.namespace.hex() == namespace
