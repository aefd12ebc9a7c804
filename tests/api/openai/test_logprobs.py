"""The names and offsets of tokens in the logprobs of /v1/completions."""

import asyncio
from types import SimpleNamespace

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from shoal.api.routes import prepare_request
from shoal.request import Logprob, Output
from tests.api.scripted import ScriptedCluster, scripted_frontend
from tests.models import BOS, EOS, save_model

PIECES = {"▁Hi": 259, "▁there": 260, "▁Hello": 261, "▁fish": 262, "▁": 263, "A": 264}


@pytest.fixture(scope="module")
def sentencepiece(tmp_path_factory):
    """A front end with a tokenizer like Mistral's: a BOS, pieces that begin with a space, and a token for each byte."""
    folder = tmp_path_factory.mktemp("sentencepiece")
    save_model(folder)
    names = [*(f"<0x{byte:02X}>" for byte in range(256)), "<s>", "</s>", "<end>", *PIECES]
    tokenizer = Tokenizer(models.Unigram([(name, -1.0) for name in names], unk_id=258, byte_fallback=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", left=1)]
    tokenizer.decoder = decoders.Sequence(steps)
    tokenizer.add_special_tokens(["<s>", "</s>", "<end>"])
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BOS)])
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="</s>").save_pretrained(folder)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ScriptedCluster.model, "vocab_size", len(names))
        return scripted_frontend(folder)


def complete(frontend, answer, top=(), **body):
    """(text, logprobs) when the model writes the tokens `answer`, with `top` as the most likely at each position."""

    def submit(request, receiver):
        for offset, token in enumerate([*answer, EOS]):
            output = Output(request.id, offset, [token], 0, [Logprob(token, -9.0, list(top))])
            output.finish_reason = "stop" if token == EOS else None
            asyncio.get_running_loop().call_soon(lambda output=output: tracked.open and receiver(output))
        tracked = SimpleNamespace(open=True)
        return tracked

    async def ask(stream):
        given = {"prompt": "Hi", "logprobs": len(top), "max_tokens": 50, "stream": stream} | body
        handler = await prepare_request(frontend, "/v1/completions", given)
        if stream:
            return [chunk["choices"][0] async for chunk in handler.stream_chunks()]
        return (await handler.full_response())["choices"]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(frontend.supervisor, "submit", submit)
        [whole], chunks = asyncio.run(ask(False)), asyncio.run(ask(True))
    assert [x for chunk in chunks for x in chunk["logprobs"]["text_offset"]] == whole["logprobs"]["text_offset"]
    return whole["text"], whole["logprobs"]


@pytest.mark.parametrize(
    ("answer", "body", "text", "offsets"),
    [
        ("é!".encode(), {"prompt": "a🐠b", "echo": True}, "a🐠bé!", [0, 0, 1, 1, 1, 1, 2, 3, 3, 4, 5]),
        (b"c", {"prompt": [BOS, *"éb".encode()], "echo": True}, "<s>ébc", [0, 3, 3, 4, 5, 6]),
        (b"c", {"prompt": "ab", "echo": True, "return_tokens_as_token_ids": True}, "abc", [0, 0, 1, 2, 3]),
        (b"c", {"prompt": "ab", "echo": True, "add_special_tokens": False}, "abc", [0, 1, 2, 3]),
        (b"d", {"prompt": "abc", "echo": True, "truncate_prompt_tokens": 2}, "bcd", [0, 1, 2, 3]),
        ([*b"a", BOS, *b"b"], {}, "ab", [0, 1, 1, 2]),
        ([*b"a", BOS, *b"b"], {"skip_special_tokens": False}, "a<s>b", [0, 1, 4, 5]),
        (b"a\xffb", {}, "a\ufffdb", [0, 1, 2, 3]),
        (b"a.,b", {"stop": ".,"}, "a", [0, 1, 1]),
    ],
)
def test_every_offset_indexes_the_text(frontend, answer, body, text, offsets):
    actual_text, logprobs = complete(frontend, answer, **body)
    assert (actual_text, logprobs["text_offset"]) == (text, offsets)


def test_offsets_allow_for_a_first_space_that_is_not_in_the_text(sentencepiece):
    text, logprobs = complete(sentencepiece, [PIECES["▁Hello"], PIECES["▁fish"]], prompt="Hi there", echo=True)
    assert (text, logprobs["text_offset"]) == ("Hi there Hello fish", [0, 0, 2, 8, 14, 19])


def test_a_part_of_a_character_is_named_by_its_bytes(frontend):
    _, logprobs = complete(frontend, b"\xc3", top=[(0xE7, -1.0)])
    assert logprobs["tokens"][0] == "bytes:\\xc3"
    assert logprobs["top_logprobs"][0] == {"bytes:\\xe7": -1.0, "bytes:\\xc3": -9.0}


def test_two_tokens_with_one_text_keep_both_their_logprobs(sentencepiece):
    _, logprobs = complete(sentencepiece, [PIECES["A"]], top=[(ord("A"), -1.0)])
    assert logprobs["top_logprobs"][0] == {"token_id:65": -1.0, "A": -9.0}
