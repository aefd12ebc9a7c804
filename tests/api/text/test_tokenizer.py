"""The model's tokenizer."""

import pytest

from shoal import RequestError
from shoal.api.text.tokenizer import ModelTokenizer, TokenizerFiles


def test_a_model_without_a_tokenizer_takes_ids(tmp_path):
    bare = ModelTokenizer(TokenizerFiles.read(tmp_path), 10, [2, 99])
    assert (bare.encode([1, 2]), bare.eos_ids) == ([1, 2], [2])
    with pytest.raises(RequestError, match="no tokenizer files: send token ids"):
        bare.encode("text")
