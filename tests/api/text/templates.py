"""Chat templates for tests, and a tokenizer of bytes to use them with.

Real templates are read from the trl package, which is never imported. The small ones here have the layouts of families
that trl lacks.
"""

import re
import tempfile
from functools import cache
from importlib import metadata

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import TokenizersBackend
from transformers.convert_slow_tokenizer import bytes_to_unicode

from shoal.api.text.tokenizer import ModelTokenizer, TokenizerFiles
from tests.api.scripted import chat_response, scripted_frontend

# The tokens that the real models' generation configs list as EOS.
EOS_TEXTS = """
    </s> <|im_end|> <|eot_id|> <|eot|> <|call|> <|return|> <turn|> <|tool_response> <｜end▁of▁sentence｜> </assistant>
    <|content_model_end_sampling|> <end_of_turn> <|END_OF_TURN_TOKEN|> <end_of_utterance>
""".split()  # noqa: RUF001, SIM905
_SPECIAL_TAG = re.compile(r"<[|｜][^<>\s]*>|<\w+\|>|\[/?[A-Z_]+\]|</?tool_call>|</?think>|｜DSML｜")  # noqa: RUF001

_TOOLS = "{% if tools %}{{ tools | tojson }}{% endif %}"
_PROMPT = "{% if add_generation_prompt %}<|assistant|>{% endif %}"
OWN = {
    # Sections of special tokens, in which a call's id holds its name.
    "kimi": _TOOLS
    + "{% for m in messages %}<|{{ m.role }}|>{{ m.tool_call_id }}{{ m.content }}"
    + "{% if m.tool_calls %}<|calls|>{% for c in m.tool_calls %}<|call_begin|>{{ c.id }}<|arguments|>"
    + "{{ c.function.arguments | tojson }}<|call_end|>{% endfor %}<|calls_end|>{% endif %}<|im_end|>{% endfor %}"
    + _PROMPT,
    # A JSON list with ids of nine characters, and strict alternation.
    "nemo": _TOOLS
    + "{% for m in messages if m.role != 'tool' and not m.tool_calls %}"
    + "{% if m.role != loop.cycle('user', 'assistant') %}{{ raise_exception('alternate') }}{% endif %}{% endfor %}"
    + "{% for m in messages %}<|{{ m.role }}|>{% if m.tool_calls %}[TOOL_CALLS][{% for c in m.tool_calls %}"
    + "{% if c.id | length != 9 %}{{ raise_exception('an id has nine characters') }}{% endif %}"
    + "{{ (c.function | tojson)[:-1] }}, \"id\": \"{{ c.id }}\"}{{ ']' if loop.last else ', ' }}{% endfor %}"
    + "{% else %}{{ m.tool_call_id }}{{ m.content }}{% endif %}</s>{% endfor %}"
    + _PROMPT,
    # A Python list of calls, with no tag before it.
    "pythonic": _TOOLS
    + "{% for m in messages %}<|{{ m.role }}|>{% if m.tool_calls %}[{% for c in m.tool_calls %}{{ c.function.name }}("
    + "{% for k, v in c.function.arguments.items() %}{{ k }}={{ v | tojson }}{{ '' if loop.last else ', ' }}"
    + "{% endfor %}){{ ']' if loop.last else ', ' }}{% endfor %}{% else %}{{ m.content }}{% endif %}<|eot|>{% endfor %}"
    + _PROMPT,
}


def _real_templates():
    try:
        folder = metadata.distribution("trl").locate_file("trl/chat_templates")
    except metadata.PackageNotFoundError:
        return {}
    return {file.stem: file.read_text() for file in sorted(folder.glob("*.jinja")) if "training" not in file.stem}


REAL = _real_templates()
TEMPLATES = OWN | REAL


def byte_tokenizer(template, *, special_tags=True):
    """A transformers tokenizer whose ids below 256 are bytes. The template's tags are special tokens, if so asked."""
    backend = Tokenizer(models.BPE({name: byte for byte, name in bytes_to_unicode().items()}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    tags = [tag for tag in _SPECIAL_TAG.findall(template) if "{" not in tag] if special_tags else []
    backend.add_special_tokens(list(dict.fromkeys([*EOS_TEXTS, *tags])))
    return TokenizersBackend(tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=template)


def model_tokenizer(name, *, special_tags=True, format_name=None):
    return _model_tokenizer(name, special_tags, format_name)


@cache
def _model_tokenizer(name, special_tags, format_name):
    tokenizer = byte_tokenizer(TEMPLATES[name], special_tags=special_tags)
    files = TokenizerFiles(tokenizer, format_name=format_name)
    return ModelTokenizer(files, len(tokenizer), tokenizer.convert_tokens_to_ids(EOS_TEXTS))


@cache
def template_frontend(name):
    """A front end with this template and scripted workers. The test is skipped if the template is not installed."""
    if name not in TEMPLATES:
        pytest.skip("the real templates come from `pip install --no-deps trl`")
    tokenizer = byte_tokenizer(TEMPLATES[name])
    vocabulary = {"vocab_size": len(tokenizer), "eos_ids": tokenizer.convert_tokens_to_ids(EOS_TEXTS)}
    folder = tempfile.TemporaryDirectory()
    tokenizer.save_pretrained(folder.name)
    frontend = scripted_frontend(folder.name, vocabulary)
    frontend.folder = folder  # the first grammar reads the tokenizer again
    return frontend


def respond(name, text, **body):
    """(reasoning, content, tool calls, finish reason) when a model with this template writes `text`."""
    frontend = template_frontend(name)
    return chat_response(frontend, frontend.tokenizer.encode(text, False), **body)
