"""`MemoryPlanner`, with its step limits as attributes of its own."""

from shoal.config import EngineConfig
from shoal.worker.distributed.parallel_config import SINGLE_PROCESS, ParallelConfig
from shoal.worker.memory.planner import MemoryPlanner
from shoal.worker.models.spec import ModelSpec


class Sizing(MemoryPlanner):
    """A `MemoryPlanner` under the names by which the model runner and the worker's builder read it."""

    left_of = MemoryPlanner.estimate_free_bytes

    def __init__(
        self, config: EngineConfig, spec: ModelSpec, device: str, parallel: ParallelConfig = SINGLE_PROCESS
    ) -> None:
        super().__init__(config, spec, device, parallel)
        self.max_len = self.limits.max_model_len
        self.max_num_seqs = self.limits.max_num_seqs
        self.max_num_batched_tokens = self.limits.max_num_batched_tokens
        self.rows = self.limits.max_forward_tokens
        self.drafting_rows = self.limits.max_tokens_with_drafts
        self.sampled_rows = self.limits.max_num_logits
        self.depth = self.limits.max_steps_in_flight
