"""Each op three times: a PyTorch reference, Triton for GPUs, and vectorised C for CPUs."""

NO_CPU_KERNELS = (
    "the CPU kernels are not built for this processor. Install Shoal with a C compiler present, "
    "on x86-64 with AVX2 or on 64-bit Arm"
)
