"""Stages a weight update: loads it into a second copy of the shard, on the host, while the first goes on serving.

All that can fail or take long happens here: checking, sharding, converting and packing. What is left for the pause
is a plain copy of each tensor.
"""

import difflib
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from shoal.errors import ConfigError
from shoal.kernels.ops import Ops
from shoal.worker.distributed.groups import ProcessGroups
from shoal.worker.loading.load import build_model
from shoal.worker.loading.weights import WeightSource
from shoal.worker.models.interface import Model
from shoal.worker.models.spec import ModelSpec

# What a trainer's model may hold, though its checkpoint does not, or names otherwise: parts that Shoal does not run,
# and T5's copies of its shared embedding.
_UNUSED_PARTS = re.compile(r"vision|visual|audio|multi_modal|pooler|mtp|coder\.embed_tokens")


class TrainerWeights(WeightSource):
    """An update's tensors, which may have the checkpoint's names or those that transformers gives them in memory."""

    def __init__(self, source: WeightSource, config_json: Mapping[str, Any]) -> None:
        # These would add a second to the start of every worker.
        from transformers.conversion_mapping import get_checkpoint_conversion_mapping
        from transformers.core_model_loading import WeightRenaming

        self.unread = set(source.names())
        self._source = source
        conversions = get_checkpoint_conversion_mapping(config_json.get("model_type", "")) or ()
        self._renamings = [each for each in conversions if isinstance(each, WeightRenaming)]

    def _given_name(self, name: str) -> str:
        for renaming in () if name in self._source else self._renamings:
            name, _ = renaming.rename_source_key(name)
        return name

    def __contains__(self, name: str) -> bool:
        return self._given_name(name) in self._source

    def names(self) -> list[str]:
        return self._source.names()

    def find(self, name: str) -> Tensor | None:
        name = self._given_name(name)
        self.unread -= {name, name.removeprefix("model.")}
        return self._source.find(name)

    def note_unused(self, names: Iterable[str]) -> None:
        self.unread.update(filter(self._source.__contains__, names))


class _CheckedWeights(TrainerWeights):
    """An update that refuses a type which a layer would convert without a word, and explains a missing name."""

    def __init__(
        self,
        source: WeightSource,
        config_json: Mapping[str, Any],
        first_dtypes: Mapping[str, str],
        is_quantized: bool,
    ) -> None:
        super().__init__(source, config_json)
        self._first_dtypes = first_dtypes
        self._is_quantized = is_quantized

    def find(self, name: str) -> Tensor | None:
        tensor = super().find(name)
        if tensor is not None and not (tensor.is_floating_point() and tensor.itemsize > 1):
            expected = self._first_dtypes.get(name, str(tensor.dtype) if self._is_quantized else "a float type")
            if str(tensor.dtype) != expected:
                raise ConfigError(f"{name} is of type {tensor.dtype}, but the model's is of {expected}")
        return tensor

    def get(self, name: str, shape: tuple[int, ...]) -> Tensor:
        if name not in self:
            closest = difflib.get_close_matches(name, self.unread - self._first_dtypes.keys(), 1)
            hint = f", though it has {closest[0]}" if closest else ""
            raise ConfigError(f"the update lacks {name}{hint}. It must have every tensor, under the checkpoint's names")
        return super().get(name, shape)


@dataclass(frozen=True)
class WeightStager:
    """Stages updates for one process's shard of a model. It may run beside the steps, on any thread."""

    model: Model
    spec: ModelSpec
    ops: Ops
    groups: ProcessGroups
    config_json: Mapping[str, Any]
    first_dtypes: Mapping[str, str]  # of each tensor in the checkpoint that `model` was loaded from

    def stage(self, source: WeightSource) -> tuple[list[Tensor], set[str]]:
        """Return the new value of each of `Model.weight_tensors`, and the names that mean nothing to this shard.

        Raises ConfigError if the source cannot replace the model's weights.
        """
        checked = _CheckedWeights(source, self.config_json, self.first_dtypes, self.spec.quant is not None)
        staged = build_model(self.spec, self.ops.on_host(), max_model_len=2, max_num_tokens=0, groups=self.groups)
        staged.load_weights(checked)
        self._require_same_formats(staged)
        unknown = checked.unread - self.first_dtypes.keys()
        return staged.weight_tensors(), {name for name in unknown if not _UNUSED_PARTS.search(name)}

    def _require_same_formats(self, staged: Model) -> None:
        if staged.has_logits != self.model.has_logits:
            raise ConfigError("lm_head cannot be added or removed in place")
        for old, new in zip(self.model.weights, staged.weights, strict=True):
            if [(x.dtype, x.shape) for x in old.tensors()] != [(x.dtype, x.shape) for x in new.tensors()]:
                raise ConfigError(f"{old.name} cannot be replaced in place: the update ties or quantises it otherwise")
        if staged.kv_scales != self.model.kv_scales:
            raise ConfigError("the KV cache scales cannot change in place")
