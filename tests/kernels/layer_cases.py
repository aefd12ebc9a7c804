"""The layers on which both the CPU and the Triton kernels are checked."""

from shoal.kernels.checks import AttentionCase, DeltaNetCase

WINDOWED = AttentionCase(16, 2, 1, tokens_per_block=4, window=9, sinks=3)
LATENT = AttentionCase(48, 3, 1, rotary_dim=16, latent=True)
DELTA = DeltaNetCase(1, 6, 2, 10, kernel=3)
ATTENTION_KINDS = [
    AttentionCase(16, 1, 2, rotary_dim=0, max_distance=5),
    AttentionCase(16, 2, 1, rotary_dim=0, cross=True),
    AttentionCase(24, 1, 1, rotary_dim=6, normed=True),
    AttentionCase(48, 3, 2, tokens_per_block=2, encoding="nvfp4"),
    AttentionCase(40, 2, 1, rotary_dim=8, latent=True, encoding="fp8"),
    AttentionCase(48, 2, 1, rotary_dim=24, latent=True, encoding="nvfp4"),  # a group spans the rank's end
    AttentionCase(576, 16, 1, rotary_dim=64, latent=True),
]
