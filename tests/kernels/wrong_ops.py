"""A backend with a small error, for showing that the checks would catch one."""

import torch

from shoal.kernels.reference import ReferenceAttention, ReferenceOps


def with_wrong_scale(device, factor):
    """The reference ops in bfloat16, except that attention's scale is off by that factor."""

    class WrongAttention(ReferenceAttention):
        def _run(self, plan, queries, kv_cache, out, scale, *rest):
            super()._run(plan, queries, kv_cache, out, factor * scale, *rest)

    class WrongOps(ReferenceOps):
        attention_backend = WrongAttention()

    return WrongOps(device, torch.bfloat16)
