"""Each op three times: a PyTorch reference, Triton for GPUs, and vectorised C for CPUs."""
