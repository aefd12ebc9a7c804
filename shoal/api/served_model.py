"""The front end's part of a model: its tokenizer, its defaults and its limits. A rolling upgrade replaces it."""

from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path

from shoal.api.embedding.inputs import EmbeddingInputProcessor
from shoal.api.embedding.pooling_config import PoolingConfig
from shoal.api.input_processor import InputProcessor
from shoal.api.sampling_defaults import read_sampling_defaults
from shoal.api.text.grammar_builder import GrammarBuilder
from shoal.api.text.tokenizer import ModelTokenizer, TokenizerFiles
from shoal.cache.hashing import digest
from shoal.cluster.messages import WorkerInfo
from shoal.config import EngineConfig
from shoal.errors import ConfigError
from shoal.worker.loading.checkpoint import Checkpoint, read_json
from shoal.worker.loading.file_hash import file_sha256

_TOKENIZER_FILES = (
    *("token*", "vocab*", "merges.txt", "added_tokens.json", "special_tokens_map.json", "*.model", "*.tiktoken"),
    *("chat_template.*", "additional_chat_templates/*"),
)


def _hash_tokenizer_files(folder: Path, config: EngineConfig) -> bytes:
    """A hash of all that `TokenizerFiles.read` depends on."""
    settings = [config.chat_template or "", config.response_template or ""]
    named = [Path(each).expanduser() for each in settings]
    files = sorted({file for pattern in _TOKENIZER_FILES for file in folder.glob(pattern)}) + named
    kind = [read_json(folder / "config.json").get(key) for key in ("model_type", "tokenizer_class")]
    contents = [part for file in files if file.is_file() for part in (file.name.encode(), file_sha256(file))]
    return digest(repr((settings, kind)).encode(), *contents)


class ModelFiles:
    """What the front end reads of a checkpoint. The tokenizer is slow to load, so it loads in the background.

    It is also large, so that of the `earlier` files is shared if it would be the same.
    """

    def __init__(self, config: EngineConfig, checkpoint: Checkpoint, earlier: "ModelFiles | None" = None) -> None:
        self.config = config
        self.checkpoint = checkpoint
        self.folder = folder = checkpoint.folder()
        self.sampling_defaults = read_sampling_defaults(folder) if config.generation_config == "auto" else {}
        self.pooling = PoolingConfig.read(folder)
        self._tokenizer_hash: bytes = _hash_tokenizer_files(folder, config)
        self.tokenizer: Future[TokenizerFiles]
        if earlier and earlier._tokenizer_hash == self._tokenizer_hash:
            self.tokenizer = earlier.tokenizer
            return
        read = partial(TokenizerFiles.read, folder, config.chat_template, config.response_template)
        thread = ThreadPoolExecutor(1)
        self.tokenizer = thread.submit(partial(TokenizerFiles, None) if config.skip_tokenizer_init else read)
        thread.shutdown(wait=False)

    def require_same_inputs(self, served: "ModelFiles") -> None:
        """Raise ConfigError unless requests that were prepared for the `served` model mean the same to this one."""
        ours, theirs = (each.tokenizer.result().tokenizer for each in (self, served))
        if ours is not theirs and (ours and ours.get_vocab()) != (theirs and theirs.get_vocab()):
            raise ConfigError(
                "its tokenizer has another vocabulary than the served model's: start a new cluster for it"
            )
        if self.pooling != served.pooling:
            raise ConfigError("it pools embeddings otherwise than the served model: start a new cluster for it")


class ServedModel:
    """The tokenizer and the input processors for a model that the workers have loaded."""

    def __init__(self, files: ModelFiles, model: WorkerInfo, earlier: "ServedModel | None" = None) -> None:
        self.files = files
        self._eos_ids: list[int] = model.eos_ids
        self.tokenizer: ModelTokenizer
        if earlier and earlier.files.tokenizer is files.tokenizer and earlier._eos_ids == model.eos_ids:
            self.tokenizer = earlier.tokenizer
        else:
            self.tokenizer = ModelTokenizer(files.tokenizer.result(), model.vocab_size, model.eos_ids)
        supports_grammars = model.eos_ids and self.tokenizer.backend is not None
        self._grammars = GrammarBuilder(files.folder, model.vocab_size, model.eos_ids) if supports_grammars else None
        self.inputs = InputProcessor(self.tokenizer, self._grammars, model.max_model_len, model.has_encoder)
        self.embedding_inputs = None if model.has_encoder else self._embedding_processor(model)

    def close(self) -> None:
        """End the processes that build grammars. Those of a model that a roll has replaced end when it is collected."""
        if self._grammars:
            self._grammars.close()

    def _embedding_processor(self, model: WorkerInfo) -> EmbeddingInputProcessor:
        pooling = self.files.pooling or PoolingConfig.default(is_encoder_only=model.is_encoder_only)
        trained_length = None if self.files.config.max_model_len else pooling.max_tokens
        max_tokens = min(model.max_model_len, trained_length or model.max_model_len)
        return EmbeddingInputProcessor(self.tokenizer, pooling, max_tokens)
