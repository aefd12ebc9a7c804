import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models

from shoal.api.text.detokenizer import Detokenizer, StopStrings
from shoal.api.text.tokenizer import ModelTokenizer, TokenizerFiles
from shoal.errors import RequestError
from tests.models import VOCABULARY


@pytest.fixture(scope="module")
def vocabulary(tiny):
    return ModelTokenizer(TokenizerFiles.read(tiny), VOCABULARY, [])


def spoken(tokenizer, prompt, tokens):
    detokenizer = Detokenizer(tokenizer, prompt)
    return [*map(detokenizer.add, tokens), detokenizer.flush()]


def test_a_character_split_over_tokens_comes_whole(vocabulary):
    assert spoken(vocabulary.backend, b"x", "é🐟".encode()) == ["", "é", "", "", "", "🐟", ""]


def test_a_prompt_that_ends_inside_a_character_is_not_repeated(vocabulary):
    data = "some text 🐟!".encode()
    assert "".join(spoken(vocabulary.backend, data[:-3], data[-3:])) == "🐟!"


@given(st.text(), st.binary())
def test_any_bytes_read_as_they_would_whole(vocabulary, prompt, data):
    prompt = f"{prompt}."
    assert "".join(spoken(vocabulary.backend, prompt.encode(), data)) == data.decode(errors="replace")


def test_sentencepiece_spaces_and_invalid_bytes():
    tokenizer = Tokenizer(models.BPE({"▁a": 0, "▁b": 1, "<0x41>": 2, "<0xFF>": 3}, []))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", left=1)]
    tokenizer.decoder = decoders.Sequence(steps)
    assert "".join(spoken(tokenizer, [0], [1, 0])) == " b a"
    # The second byte changes how the first one reads, at which the library raises.
    assert "".join(spoken(tokenizer, [0], [2, 3, 1, 0])) == "A\ufffd b a"


@given(st.lists(st.text("abc", max_size=3)), st.lists(st.text("abc", min_size=1, max_size=4), min_size=1, max_size=3))
def test_text_ends_before_the_first_stop_to_appear(pieces, stops):
    filter_, said, seen = StopStrings(stops), "", ""
    for piece in pieces:
        said, seen = said + filter_.add(piece), seen + piece
        found = [seen.index(stop) for stop in stops if stop in seen]
        assert filter_.stopped == bool(found)
        if found:
            assert said == seen[: min(found)]
            return
    assert said + filter_.flush() == seen


def test_a_model_without_a_tokenizer_takes_ids(tmp_path):
    bare = ModelTokenizer(TokenizerFiles.read(tmp_path), 10, [2, 99])
    assert (bare.encode([1, 2]), bare.eos_ids) == ([1, 2], [2])
    with pytest.raises(RequestError, match="no tokenizer files: send token ids"):
        bare.encode("text")


@pytest.mark.parametrize("run", [b"\x80" * 500, b"\xe2\x82" * 250, b"\xf0\x9f\x90" * 170])
def test_a_long_run_without_text_is_not_held(vocabulary, run):
    detokenizer, said = Detokenizer(vocabulary.backend, [97]), ""
    for token in (*run, *[257] * 100, *"🐟".encode()):
        said += detokenizer.add(token)
        assert len(detokenizer._held) < 40
    assert said == (run + "🐟".encode()).decode(errors="replace")
