"""The margin that lets a GPU worker be replaced by one that measures a little less free memory."""

from shoal._fields import format_size
from shoal.config import EngineConfig
from shoal.errors import ConfigError
from shoal.worker.distributed.parallel_config import ParallelConfig
from shoal.worker.memory.plan import MemoryPlan
from shoal.worker.memory.planner import MemoryPlanner
from shoal.worker.models.spec import ModelSpec

_MARGIN_BYTES = 256 << 20
_MAX_MARGIN_FRACTION = 0.1  # of the free memory


def length_with_margin(
    config: EngineConfig, spec: ModelSpec, parallel: ParallelConfig, plan: MemoryPlan
) -> tuple[int, str | None]:
    """The longest request that a GPU with a little less free memory than `plan` found would still hold.

    If the settings would be refused on such a GPU, returns the plan's own length, and a warning for the user.
    """
    margin = min(_MARGIN_BYTES, int(plan.free_bytes * _MAX_MARGIN_FRACTION))
    try:
        return MemoryPlanner(config, spec, "cuda", parallel).plan(plan.free_bytes - margin).max_model_len, None
    except ConfigError as error:
        warning = f"A replacement worker with {format_size(margin)} less memory could not start: {error}"
        return plan.max_model_len, warning
