"""Multi-head latent attention (MLA).

The cache holds one latent c for each token. A head's key would be W_UK c and its value W_UV c. Since
q . (W_UK c) = (q W_UK) . c, the query is mapped to the latent space instead, and W_UV is applied once, to the weighted
sum of the latents. Positions are carried by a short rotary part at the end of each query and latent.

That *absorbed* form reads the least memory, but a query and a key cost it about three times the arithmetic. So for the
sequences that the attention backend lists as long prefills, the keys and values are computed after all.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from shoal.kernels.attention import LatentProjections, can_unabsorb
from shoal.worker.layers.context import Buffer, LayerContext
from shoal.worker.layers.linear import ColumnParallelLinear, Projection, ReplicatedLinear, RowParallelLinear
from shoal.worker.layers.matrix import LoadedWeight, MatrixWeight
from shoal.worker.layers.parameter import KvScales, norm_weight
from shoal.worker.layers.quant.method import UNQUANTIZED, MatrixShape, WeightSlice
from shoal.worker.layers.rope import Rope
from shoal.worker.loading.weights import WeightSource
from shoal.worker.models.interface import AttentionCacheSpec, CacheUse, ForwardContext

_LATENT_NORM_EPS = 1e-6  # transformers uses this for the two inner norms, whatever the config's rms_norm_eps is


@dataclass(frozen=True, kw_only=True)
class MlaConfig:
    """The sizes of an MLA layer, under the names that DeepSeek's configs use."""

    hidden_size: int
    num_heads: int
    q_lora_rank: int | None  # None if the queries are projected in one step
    kv_lora_rank: int
    qk_nope_head_dim: int
    v_head_dim: int
    rope: Rope
    rope_interleaved: bool  # the checkpoint's rotary pairs are neighbours: elements 2i and 2i + 1
    bias: bool

    def supports_tp(self, tp_size: int) -> bool:
        return self.num_heads % tp_size == 0

    def cache_spec(self, tp_size: int) -> AttentionCacheSpec:
        """The same for any `tp_size`: every shard caches the whole latent."""
        return AttentionCacheSpec(1, self.kv_lora_rank + self.rope.rotary_dim, halves=1)

    def build(self, context: LayerContext, layer_prefix: str, cache_index: int) -> "Mla":
        return Mla(context, f"{layer_prefix}.self_attn", self, cache_index)


class Mla:
    """An MLA layer. Tensor parallelism divides its heads, and replicates the projections to the latents."""

    def __init__(self, context: LayerContext, prefix: str, config: MlaConfig, cache_index: int) -> None:
        hidden_size, workspace, num_heads = config.hidden_size, context.workspace, config.num_heads // context.tp_size
        self.cache_use = CacheUse(num_heads, config.kv_lora_rank, KvScales(context, prefix))
        self._ops = context.ops
        self._cache_index = cache_index
        qk_head_dim = config.qk_nope_head_dim + config.rope.rotary_dim
        self._scale = qk_head_dim**-0.5 * config.rope.softmax_scale_factor
        self._always_absorbs = not can_unabsorb(qk_head_dim, config.v_head_dim)
        self._rope_table = context.rope_table(config.rope)
        self.q_a_proj = None
        if config.q_lora_rank:
            q_a = Projection(f"{prefix}.q_a_proj", config.q_lora_rank)
            self.q_a_proj = ReplicatedLinear(context, q_a, hidden_size, bias=config.bias)
            self._q_a_norm = norm_weight(context, f"{prefix}.q_a_layernorm", config.q_lora_rank)
            self._q_latent = workspace.get(Buffer.Q_LATENT, config.q_lora_rank)
        query_name = f"{prefix}.q_b_proj" if config.q_lora_rank else f"{prefix}.q_proj"
        query = _ending_in_rope(query_name, config.num_heads, config.qk_nope_head_dim, config)
        latent = _ending_in_rope(f"{prefix}.kv_a_proj_with_mqa", 1, config.kv_lora_rank, config)
        self.q_proj = ColumnParallelLinear(context, query, config.q_lora_rank or hidden_size)
        self.kv_a_proj = ReplicatedLinear(context, latent, hidden_size, bias=config.bias)
        self._kv_a_norm = norm_weight(context, f"{prefix}.kv_a_layernorm", config.kv_lora_rank)
        self.w_uk = _AbsorbedProjection(context, f"{prefix}.kv_b_proj", config, of_keys=True)
        self.w_uv = _AbsorbedProjection(context, f"{prefix}.kv_b_proj", config, of_keys=False)
        output = Projection(f"{prefix}.o_proj", hidden_size)
        self.o_proj = RowParallelLinear(context, output, config.num_heads * config.v_head_dim, bias=config.bias)
        self._buffers = (
            workspace.get(Buffer.QKV, self.q_proj.out_features),
            workspace.get(Buffer.ABSORBED_QUERY, num_heads * latent.out_features),
            workspace.get(Buffer.KV_LATENT, latent.out_features),
            workspace.get(Buffer.LATENT_OUTPUT, num_heads * config.kv_lora_rank),
            workspace.get(Buffer.ATTENTION_OUTPUT, num_heads * config.v_head_dim),
        )

    def __call__(self, x: Tensor, step: ForwardContext, out: Tensor) -> None:
        ops, (kv_cache, plan) = self._ops, step.paged(self._cache_index)
        queries, absorbed, _, latent_output, attention_output = (buffer[: len(x)] for buffer in self._buffers)
        self.q_proj(self._q_proj_input(x), queries)
        if self._always_absorbs:
            plan = replace(plan, long_prefills=())
        absorbed_rows = plan.other_rows()
        for rows in absorbed_rows:
            self.w_uk(queries[rows], absorbed[rows])
        self.write_cache(x, step)
        ops.attention_backend.run_latent(plan, absorbed, kv_cache, latent_output, scale=self._scale)
        for rows in absorbed_rows:
            self.w_uv(latent_output[rows], attention_output[rows])
        if plan.long_prefills:
            weights = LatentProjections(self.w_uk.matrix.data, self.w_uv.matrix.data, self._rope_table)
            ops.attention_backend.run_unabsorbed(plan, queries, weights, kv_cache, attention_output, scale=self._scale)
        self.o_proj(attention_output, out)

    def write_cache(self, x: Tensor, step: ForwardContext) -> None:
        """Write the tokens' latents to the KV cache. The same op rotates whatever absorbed queries the buffer holds."""
        _, absorbed, latents, _, _ = (buffer[: len(x)] for buffer in self._buffers)
        kv_cache, _ = step.paged(self._cache_index)
        self.kv_a_proj(x, latents)
        self._ops.rotate_and_store_latent(
            absorbed, latents, self._rope_table, self._kv_a_norm, _LATENT_NORM_EPS, step.batch, kv_cache
        )

    def _q_proj_input(self, x: Tensor) -> Tensor:
        if self.q_a_proj is None:
            return x
        self.q_a_proj(x, q_latent := self._q_latent[: len(x)])
        self._ops.rms_norm(q_latent, self._q_a_norm, _LATENT_NORM_EPS)
        return q_latent


class _AbsorbedProjection(MatrixWeight):
    """W_UK (query to latent) or W_UV (latent to value): a matrix for each of this shard's heads, cut from `kv_b_proj`.

    Both are dequantised, because W_UK is transposed and its scales would then run along the wrong axis.
    """

    def __init__(self, context: LayerContext, name: str, config: MlaConfig, *, of_keys: bool) -> None:
        size = (config.kv_lora_rank, config.qk_nope_head_dim) if of_keys else (config.v_head_dim, config.kv_lora_rank)
        super().__init__(context, name, MatrixShape(*size, count=config.num_heads // context.tp_size), [name])
        self.quant_method = UNQUANTIZED
        self._config = config
        self._of_keys = of_keys
        self._whole_shape = config.num_heads * (config.qk_nope_head_dim + config.v_head_dim), config.kv_lora_rank
        self._own = WeightSlice(context.tp_slice(self._whole_shape[0]))

    def load(self, source: WeightSource) -> None:
        key_dim, value_dim = self._config.qk_nope_head_dim, self._config.v_head_dim
        weight = self._read(source, f"{self.name}.weight", self._whole_shape).shard(self._own).dequantized()
        keys, values = weight.data.unflatten(0, (-1, key_dim + value_dim)).split((key_dim, value_dim), dim=1)
        self._write([LoadedWeight(UNQUANTIZED, head, len(head)) for head in (keys.mT if self._of_keys else values)])

    def __call__(self, x: Tensor, out: Tensor) -> None:
        self._ops.head_linear(x, self.matrix, out)


def _ending_in_rope(name: str, num_heads: int, nope_dim: int, config: MlaConfig) -> Projection:
    """A projection to heads of `nope_dim` elements and a rotary part.

    The ops rotate element i of that part with element i + rotary_dim / 2, so interleaved pairs are reordered.
    """
    rows = torch.arange(num_heads * (nope_dim + config.rope.rotary_dim)).view(num_heads, -1)
    order = torch.cat((rows[:, :nope_dim], rows[:, nope_dim::2], rows[:, nope_dim + 1 :: 2]), dim=1).flatten()
    return Projection(name, rows.numel(), order if config.rope_interleaved else None)
