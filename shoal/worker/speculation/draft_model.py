"""Reads and loads what `speculative_model` names, and refuses what cannot draft for the model."""

import logging
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from shoal.config import EngineConfig
from shoal.errors import ConfigError
from shoal.kernels.ops import Ops
from shoal.worker.distributed.groups import NO_GROUPS, ProcessGroups
from shoal.worker.loading.checkpoint import Checkpoint
from shoal.worker.loading.load import build_model
from shoal.worker.loading.tokenizer import load_tokenizer
from shoal.worker.loading.weights import DummyWeights, SafetensorsWeights, WeightSource
from shoal.worker.memory.planner import MemoryPlanner
from shoal.worker.models.decoder import Decoder, DecoderConfig
from shoal.worker.models.interface import Model, StateCacheSpec
from shoal.worker.models.mtp import MtpConfig, MtpHead
from shoal.worker.models.spec import DraftSpec, ModelSpec

logger = logging.getLogger(__name__)

_MIN_SHARED_VOCABULARY = 0.99  # of the tokens. The models of one family often differ in a few special ones
_VOCABULARY_TENSORS = ("model.embed_tokens.weight", "lm_head.weight")


def with_draft_model(config: EngineConfig, spec: ModelSpec, checkpoint: Checkpoint) -> ModelSpec:
    """The spec of that checkpoint's model, with the draft model that the settings name, if any."""
    if not config.speculative_model:
        return spec
    if spec.config.has_encoder:
        raise ConfigError("an encoder-decoder model takes no speculative_model: speculative_tokens alone works")
    if (draft := checkpoint.with_draft(config).draft) is None:
        return replace(spec, draft=DraftSpec(_mtp_spec(spec), checkpoint))
    try:
        return replace(spec, draft=DraftSpec(_draft_model_spec(spec, checkpoint.folder(), draft.folder()), draft))
    except ConfigError as error:
        raise _cannot_draft(config, error) from None


def _cannot_draft(config: EngineConfig, error: ConfigError) -> ConfigError:
    return ConfigError(f"speculative_model {config.speculative_model} cannot draft: {error}")


def _mtp_spec(spec: ModelSpec) -> ModelSpec:
    if not isinstance(spec.config, DecoderConfig):
        raise ConfigError("speculative_model mtp needs Shoal's own code for the model: name a draft model")
    if spec.mtp is None:
        raise ConfigError(
            "speculative_model is mtp, but Shoal knows no multi-token-prediction head of this model: name a draft model"
        )
    head = MtpConfig.of(spec.config, spec.mtp)
    return replace(spec, config=head, cache_specs=head.cache_specs(tp_size=1))


def _draft_model_spec(spec: ModelSpec, folder: Path, draft_folder: Path) -> ModelSpec:
    """The draft model's spec, with the model's vocabulary size: see `_ResizedVocabulary`."""
    draft = ModelSpec.read(draft_folder)
    if not isinstance(draft.config, DecoderConfig):
        raise ConfigError("it is not a decoder-only model")
    if any(isinstance(layer, StateCacheSpec) for layer in draft.cache_specs):
        raise ConfigError("it has linear attention, whose state cannot be taken back after a rejected draft")
    if (ours := load_tokenizer(folder)) is not None and (theirs := load_tokenizer(draft_folder)) is not None:
        vocabulary = ours.get_vocab().items()
        if (share := len(vocabulary & theirs.get_vocab().items()) / len(vocabulary)) < _MIN_SHARED_VOCABULARY:
            raise ConfigError(f"its tokenizer has the same id for only {int(100 * share)}% of the model's tokens")
    elif draft.vocab_size != spec.vocab_size:
        raise ConfigError(f"its vocabulary has {draft.vocab_size:,} tokens, and the model's {spec.vocab_size:,}")
    config = replace(draft.config, vocab_size=spec.vocab_size, is_embedder=False)
    return replace(draft, config=config, vocab_size=spec.vocab_size)


class _ResizedVocabulary(WeightSource):
    """A checkpoint whose embedding and LM head are cut, or filled with zeros, to a number of rows.

    Models with one tokenizer may pad their vocabularies to different sizes, and each must take the other's tokens.
    """

    def __init__(self, source: WeightSource, vocab_size: int) -> None:
        self._source = source
        self._vocab_size = vocab_size

    def __contains__(self, name: str) -> bool:
        return name in self._source

    def find(self, name: str) -> Tensor | None:
        tensor = self._source.find(name)
        if tensor is None or name not in _VOCABULARY_TENSORS or len(tensor) == self._vocab_size:
            return tensor
        return torch.nn.functional.pad(tensor, (0, 0, 0, self._vocab_size - len(tensor)))


def load_draft_model(
    planner: MemoryPlanner, model: Model, ops: Ops, groups: ProcessGroups, *, is_updated: bool
) -> Model | None:
    """Load this process's shard of the draft model, if any, of the `model` whose planner this is.

    `is_updated` says that `model` has a trainer's weights. The trainer may have overwritten the checkpoint with one
    that has no MTP head, and that must not keep a dead worker from being replaced.
    """
    if not (planner.draft and planner.spec.draft):
        return None
    spec, limits, parallel = planner.draft.spec, planner.draft.limits, planner.draft.parallel
    own_groups = ProcessGroups(parallel, groups.tp) if parallel.tp_size > 1 else NO_GROUPS

    def load(source: WeightSource) -> Model:
        draft = build_model(spec, ops, limits.max_model_len, limits.max_forward_tokens, own_groups)
        if isinstance(draft, MtpHead):
            assert isinstance(model, Decoder)
            draft.share_vocabulary_with(model)
        draft.load_weights(source)
        return draft

    if planner.config.load_format != "dummy":
        try:
            files = planner.spec.draft.checkpoint.weight_files()
            return load(_ResizedVocabulary(SafetensorsWeights(files), spec.vocab_size))
        except ConfigError as error:
            if not is_updated:
                raise _cannot_draft(planner.config, error) from None
            logger.warning("%s. It has random weights on this worker", _cannot_draft(planner.config, error))
    return load(DummyWeights(ops.device, ops.dtype))
