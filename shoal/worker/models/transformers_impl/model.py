"""The `Model` that runs transformers' code."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from shoal.worker.layers.context import Buffer, LayerContext, Weight
from shoal.worker.layers.parameter import KvScales
from shoal.worker.loading.weights import WeightSource
from shoal.worker.models.interface import CacheUse, ForwardContext, Model
from shoal.worker.models.transformers_impl.attention import (
    WITHOUT_MASK,
    Attend,
    attending_with,
    paged_attention,
    use_attention,
)
from shoal.worker.models.transformers_impl.check import compare_with_transformers
from shoal.worker.models.transformers_impl.config import TransformersConfig, refusing
from shoal.worker.models.transformers_impl.load import load_model

# How many temporaries of the hidden size, and of the widest layer's, are taken to exist at once.
_LIVE_HIDDEN_STATES, _LIVE_WIDE_ACTIVATIONS = 8, 4


class _TorchWeights(Weight):
    """The weights that stay in transformers' modules, such as norms, embeddings and stacked experts."""

    def __init__(self, context: LayerContext, nbytes: int) -> None:
        super().__init__(context, "transformers' modules")
        self.loaded: list[Tensor] = []
        self._nbytes = nbytes

    @property
    def nbytes(self) -> int:
        return self._nbytes

    def load(self, source: WeightSource) -> None:
        """Nothing: `load_model` reads them."""

    def tensors(self) -> list[Tensor]:
        return self.loaded


class TransformersModel(Model):
    """One of transformers' causal language models, with Shoal's paged attention and linear layers."""

    is_capturable = False  # torch ops run between Shoal's, and some read values on the host

    def __init__(self, context: LayerContext, config: TransformersConfig) -> None:
        trace, workspace = config.trace(context.tp_size), context.workspace
        self._context = context
        self._config = config
        self._trace = trace
        self._model: Any = None  # transformers', once weights are loaded
        self._linears = {
            layer.name: layer.build(context, quantizable=not (layer.name == trace.head and trace.tied_embedding))
            for layer in trace.linears
        }
        num_values = sum(shape.numel() for shape in trace.other_weights.values())
        self._torch_weights = _TorchWeights(context, num_values * context.ops.dtype.itemsize + trace.buffer_bytes)
        workspace.reserve(Buffer.RESIDUAL, _LIVE_HIDDEN_STATES * trace.hidden_size)
        workspace.reserve(Buffer.INTERMEDIATE, _LIVE_WIDE_ACTIVATIONS * trace.widest_activation)
        cache_uses = [CacheUse(layer.num_heads, kv_scales=KvScales(context, layer.name)) for layer in trace.attention]
        super().__init__(context, cache_uses, workspace.get(Buffer.HIDDEN_STATES, trace.hidden_size))

    @torch.no_grad()
    def load_weights(self, source: WeightSource) -> None:
        """Load the weights. A model that is to run steps is first compared with plain transformers: see `check`."""
        needs_check = self._model is None and len(self.hidden_states) > 0
        with refusing(self._config.architecture):
            self._model = load_model(self._context, self._config, self._linears, source)
            self._torch_weights.loaded = [x.detach() for x in self._model.state_dict(keep_vars=True).values()]
            for use in self.cache_uses:
                assert use.kv_scales is not None
                use.kv_scales.load(source)
            use_attention(self._model, WITHOUT_MASK)
            if needs_check:
                compare_with_transformers(self._context, self._trace, self._model, self._compute_all_logits)

    def forward(self, input_ids: Tensor, step: ForwardContext) -> None:
        attend = partial(paged_attention, self._context.ops, step)
        self.hidden_states[: len(input_ids)] = self._run_body(input_ids, step.batch.positions, attend)

    def compute_logits(self, hidden_states: Tensor, out: Tensor) -> None:
        out.copy_(self._run_head(hidden_states))

    def _compute_all_logits(self, input_ids: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        return self._run_head(self._run_body(input_ids, positions, attend))

    def _run_body(self, input_ids: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        body = self._model.get_submodule(self._trace.body)
        with attending_with(attend):
            output = body(input_ids=input_ids.long()[:, None], position_ids=positions.long()[:, None], use_cache=False)
        hidden_states: Tensor = output.last_hidden_state[:, 0]
        return hidden_states

    def _run_head(self, hidden_states: Tensor) -> Tensor:
        """Run the whole model with a body that returns these hidden states: it may scale or cap the head's result."""
        body = self._model.get_submodule(self._trace.body)
        output = self._trace.body_output(last_hidden_state=hidden_states.to(self._context.ops.dtype)[:, None])
        unused_ids = torch.zeros(len(hidden_states), 1, dtype=torch.long, device=hidden_states.device)
        body.forward = lambda *_, **__: output
        try:
            logits: Tensor = self._model(input_ids=unused_ids, use_cache=False).logits[:, 0]
        finally:
            del body.forward
        return logits
