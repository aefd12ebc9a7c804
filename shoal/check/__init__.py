"""`shoal check`: checks every kernel and whole workers against the reference, times them, and writes a report.

It runs on a bare GPU host, without Ray or a network. This module imports nothing, so that `--help` is quick.
"""

# The first word of each section's title, in the order in which they run.
SECTION_NAMES = (
    *("kernels", "layer-kinds", "quantized", "worker", "families", "startup"),
    *("model", "kernel-speed", "host-copies", "model-speed"),
)
