"""The model's tokenizer."""

import asyncio
import base64
import json

import pytest
import sentencepiece
from llguidance import LLMatcher

from shoal import Chat, ConfigError, RequestError, SamplingParams
from shoal.api.text.tokenizer import ModelTokenizer, TokenizerFiles
from shoal.worker.scheduling.grammar_server import load_tokenizer
from tests.api.examples import HELLO, TOOLS
from tests.api.scripted import chat_response, scripted_frontend
from tests.api.text.templates import OWN
from tests.models import VOCABULARY


def test_a_model_without_a_tokenizer_takes_ids(tmp_path):
    bare = ModelTokenizer(TokenizerFiles.read(tmp_path), 10, [2, 99])
    assert (bare.encode([1, 2]), bare.eos_ids) == ([1, 2], [2])
    with pytest.raises(RequestError, match="no tokenizer files: send token ids"):
        bare.encode("text")


def test_a_token_that_is_a_part_of_a_character_is_named_by_its_bytes(frontend):
    tokenizer = frontend.tokenizer
    assert (tokenizer.token_text(0xE7), tokenizer.token_bytes(0xE7)) == ("bytes:\\xe7", b"\xe7")
    assert len(set(map(tokenizer.token_text, range(VOCABULARY)))) == VOCABULARY


@pytest.fixture(scope="module")
def sentencepiece_folder(tmp_path_factory):
    """A checkpoint's tokenizer files, of which tokenizer.model is the only vocabulary."""
    folder = tmp_path_factory.mktemp("sentencepiece")
    options = {"model_type": "bpe", "vocab_size": 290, "byte_fallback": True, "minloglevel": 2, "num_threads": 1}
    texts = iter(["Hello fish, hello there"] * 10)
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=texts, model_prefix=folder / "tokenizer", **options)
    config = {"tokenizer_class": "LlamaTokenizer", "chat_template": "{{ messages[0].content }}"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


def test_a_sentencepiece_model_alone_serves_text_and_grammars(sentencepiece_folder):
    reference = sentencepiece.SentencePieceProcessor(str(sentencepiece_folder / "tokenizer.model"))
    frontend = scripted_frontend(sentencepiece_folder, {"vocab_size": 290, "eos_ids": [2]})
    tokens = frontend.tokenizer.encode("Hello fish 🐠", False)
    assert tokens == reference.encode("Hello fish 🐠")
    assert frontend.tokenizer.token_text(tokens[0]).startswith(" H")
    assert chat_response(frontend, tokens)[1] == "Hello fish 🐠"  # with no space before it
    assert chat_response(frontend, tokens, guided_regex=" Hello.*")[1] == " Hello fish 🐠"


@pytest.fixture
def tiktoken_folder(tmp_path):
    """Tokenizer files in the form of Kimi's. Their code would leave a file behind if it ran."""
    tokens = [bytes([byte]) for byte in range(256)] + [b"is", b"fi", b"sh", b"ish", "鱼".encode(), b"a\xe9"]
    lines = [b"%s %d\r\n" % (base64.b64encode(token), rank) for rank, token in enumerate(tokens)]
    (tmp_path / "tiktoken.model").write_bytes(b"".join(lines))
    added = {"263": {"content": "<|im_end|>", "special": True}, "265": {"content": "<|calls|>", "special": False}}
    config = {"added_tokens_decoder": added, "eos_token": "<|im_end|>", "chat_template": OWN["kimi"]}
    config["auto_map"] = {"AutoTokenizer": ["tokenization_own.Own", None]}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    pattern = r"""'|'.join([r'[\p{Han}]+', r' ?[\p{L}&&[^\p{Han}]]+', r'\s+(?!\S)'])"""
    source = f"open({str(tmp_path / 'ran')!r}, 'w')\nclass Own:\n    pat_str = {pattern}\n"
    (tmp_path / "tokenization_own.py").write_text(source)
    return tmp_path


def test_a_tiktoken_vocabulary_serves_text_and_grammars_without_its_code(tiktoken_folder):
    frontend = scripted_frontend(tiktoken_folder, {"vocab_size": 270, "eos_ids": [263]})
    text = "fish a鱼<|calls|><|im_end|>"
    tokens = frontend.tokenizer.encode(text)
    assert tokens == [ord("f"), 259, ord(" "), ord("a"), 260, 265, 263]  # "is" merges first, and Han stands apart
    assert frontend.tokenizer.decode(tokens) == text

    call = frontend.tokenizer.encode("<|calls|><|call_begin|>functions.time:0<|arguments|>{}<|call_end|><|calls_end|>")
    assert chat_response(frontend, call, tools=TOOLS)[2] == [("time", "{}")]
    stream = asyncio.run(frontend.prepare(Chat(HELLO, TOOLS, "required"), SamplingParams()))
    on_worker = load_tokenizer(tiktoken_folder, 270, [263])
    assert LLMatcher(on_worker, stream.choices[0].request.grammar).validate_tokens(call) == len(call)
    assert not (tiktoken_folder / "ran").exists()


def test_a_tiktoken_vocabulary_without_its_pattern_is_refused(tiktoken_folder):
    (tiktoken_folder / "tokenization_own.py").unlink()
    with pytest.raises(ConfigError, match="needs the `pat_str`"):
        TokenizerFiles.read(tiktoken_folder)
