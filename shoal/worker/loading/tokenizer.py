"""Loads a checkpoint's tokenizer, from whichever files it has. The checkpoint's own code is never run."""

import ast
import base64
from importlib import import_module
from pathlib import Path
from typing import Any

from shoal.errors import ConfigError
from shoal.worker.loading.checkpoint import read_json

_TIKTOKEN_FILE = "tiktoken.model"
_VOCABULARY_FILES = ("tokenizer.model", "spiece.model", "sentencepiece.bpe.model", "vocab.json", "vocab.txt")
_TOKEN_SETTINGS = ("bos_token", "eos_token", "unk_token", "pad_token")


def load_tokenizer(folder: Path) -> Any:
    """The checkpoint's tokenizer as a transformers tokenizer, or None if it has no tokenizer files."""
    import transformers  # a slow import

    try:
        if (folder / "tokenizer.json").exists():  # unlike AutoTokenizer, this class does not import torch
            tokenizer = transformers.TokenizersBackend.from_pretrained(folder, trust_remote_code=False)
        elif (folder / _TIKTOKEN_FILE).exists():
            tokenizer = _load_tiktoken(folder)
        elif any((folder / name).exists() for name in _VOCABULARY_FILES):
            if any(folder.glob("*.model")):
                # This raises if protobuf is too old for sentencepiece. transformers would then ask for tiktoken.
                import_module("sentencepiece.sentencepiece_model_pb2")
            tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        else:
            return None
        tokenizer.backend_tokenizer.no_truncation()
        tokenizer.backend_tokenizer.no_padding()
    except Exception as error:  # tokenizers raises the bare class
        raise ConfigError(f"cannot read the tokenizer in {folder}: {error}") from None
    return tokenizer


def tokenizer_json(folder: Path) -> str:
    """The checkpoint's tokenizer in the format of tokenizer.json, which is converted if it has no such file."""
    if (file := folder / "tokenizer.json").exists():
        return file.read_text(encoding="utf-8")
    return str(load_tokenizer(folder).backend_tokenizer.to_str())


def _load_tiktoken(folder: Path) -> Any:
    """Convert a tiktoken vocabulary, as Kimi ships it: a line for each token, with its bytes in base64 and its rank."""
    from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers
    from transformers import TokenizersBackend
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    alphabet, fields = bytes_to_unicode(), (folder / _TIKTOKEN_FILE).read_bytes().split()
    names = (base64.b64decode(data).decode("latin-1").translate(alphabet) for data in fields[::2])
    ranks = dict(zip(names, map(int, fields[1::2]), strict=True))
    # tiktoken joins the two neighbours that make the token of the lowest rank, so every split of a token is a merge.
    splits = ((name[:at], name[at:]) for name in sorted(ranks, key=ranks.__getitem__) for at in range(1, len(name)))
    merges = [(left, right) for left, right in splits if left in ranks and right in ranks]
    backend = Tokenizer(models.BPE(ranks, merges, ignore_merges=True))
    words = pre_tokenizers.Split(Regex(_read_split_pattern(folder)), "isolated")
    backend.pre_tokenizer = pre_tokenizers.Sequence([words, pre_tokenizers.ByteLevel(False, use_regex=False)])
    backend.decoder = decoders.ByteLevel()

    config = read_json(folder / "tokenizer_config.json")
    added = {int(id_): token for id_, token in config.get("added_tokens_decoder", {}).items()}
    ids = range(len(ranks), max(added, default=0) + 1)  # added tokens take the next ids, so gaps must be filled
    tokens = (added.get(id_) or {"content": f"<|reserved_token_{id_}|>"} for id_ in ids)
    backend.add_tokens([AddedToken(t["content"], special=t.get("special", True), normalized=False) for t in tokens])

    settings = {name: config[name] for name in _TOKEN_SETTINGS if isinstance(config.get(name), str)}
    template_file = folder / "chat_template.jinja"
    template = template_file.read_text(encoding="utf-8") if template_file.exists() else config.get("chat_template")
    return TokenizersBackend(tokenizer_object=backend, chat_template=template, **settings)


def _read_split_pattern(folder: Path) -> str:
    """The regular expression that splits text into words, which only the tokenizer's source has, as `pat_str`."""
    for file in sorted(folder.glob("tokenization*.py")):
        for node in ast.walk(ast.parse(file.read_bytes())):
            match node:
                case ast.Assign(targets=[ast.Name("pat_str")], value=ast.Constant(str(pattern))):
                    return pattern
                case ast.Assign(
                    targets=[ast.Name("pat_str")], value=ast.Call(ast.Attribute(ast.Constant("|"), "join"), [options])
                ):
                    return "|".join(ast.literal_eval(options))
    raise ValueError(f"{_TIKTOKEN_FILE} needs the `pat_str` of a tokenization*.py beside it, or a tokenizer.json")
