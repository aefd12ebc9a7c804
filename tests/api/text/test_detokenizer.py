"""Incremental detokenisation, and stop strings."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models

from shoal.api.text.detokenizer import Detokenizer, StopStrings
from shoal.api.text.tokenizer import ModelTokenizer, TokenizerFiles
from tests.models import VOCABULARY


@pytest.fixture(scope="module")
def model_tokenizer(tiny):
    return ModelTokenizer(TokenizerFiles.read(tiny), VOCABULARY, [])


def detokenize(tokenizer, prompt, tokens):
    detokenizer = Detokenizer(tokenizer, prompt)
    return [*map(detokenizer.add, tokens), detokenizer.flush()]


def test_a_character_split_over_tokens_comes_whole(model_tokenizer):
    assert detokenize(model_tokenizer.backend, b"x", "é🐟".encode()) == ["", "é", "", "", "", "🐟", ""]


def test_a_prompt_that_ends_inside_a_character_is_not_repeated(model_tokenizer):
    data = "some text 🐟!".encode()
    assert "".join(detokenize(model_tokenizer.backend, data[:-3], data[-3:])) == "🐟!"


@given(st.text(), st.binary())
def test_any_bytes_read_as_they_would_whole(model_tokenizer, prompt, data):
    prompt = f"{prompt}."
    assert "".join(detokenize(model_tokenizer.backend, prompt.encode(), data)) == data.decode(errors="replace")


def test_sentencepiece_spaces_and_invalid_bytes():
    tokenizer = Tokenizer(models.BPE({"▁a": 0, "▁b": 1, "<0x41>": 2, "<0xFF>": 3}, []))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", left=1)]
    tokenizer.decoder = decoders.Sequence(steps)
    assert "".join(detokenize(tokenizer, [0], [1, 0])) == " b a"
    # The second byte changes how the first one reads, at which the library raises.
    assert "".join(detokenize(tokenizer, [0], [2, 3, 1, 0])) == "A\ufffd b a"


@pytest.mark.parametrize("run", [b"\x80" * 500, b"\xe2\x82" * 250, b"\xf0\x9f\x90" * 170])
def test_a_long_run_without_text_is_not_held(model_tokenizer, run):
    detokenizer, emitted = Detokenizer(model_tokenizer.backend, [97]), ""
    for token in (*run, *[257] * 100, *"🐟".encode()):
        emitted += detokenizer.add(token)
        assert len(detokenizer._pending) < 40
    assert emitted == (run + "🐟".encode()).decode(errors="replace")


@given(st.lists(st.text("abc", max_size=3)), st.lists(st.text("abc", min_size=1, max_size=4), min_size=1, max_size=3))
def test_text_ends_before_the_first_stop_to_appear(deltas, stops):
    filter_, emitted, seen = StopStrings(stops), "", ""
    for delta in deltas:
        emitted, seen = emitted + filter_.add(delta), seen + delta
        found = [seen.index(stop) for stop in stops if stop in seen]
        assert filter_.stopped == bool(found)
        if found:
            assert emitted == seen[: min(found)]
            return
    assert emitted + filter_.flush() == seen
