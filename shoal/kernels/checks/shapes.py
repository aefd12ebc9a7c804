"""The layers that are both checked and timed, so that their kernels are compiled once."""

from shoal.kernels.checks.attention import AttentionCase
from shoal.kernels.checks.delta_net import DeltaNetCase

WINDOWED = AttentionCase(128, 4, 8, rotary_dim=32, window=1000, sinks=4)
FP8 = AttentionCase(128, 4, 8, encoding="fp8")
NVFP4 = AttentionCase(128, 4, 8, encoding="nvfp4")
LATENT = AttentionCase(576, 16, 1, rotary_dim=64, latent=True)
WIDE = AttentionCase(512, 8, 2, normed=True)  # Gemma 4's global layers
LEARNED_SINKS = AttentionCase(64, 8, 8, window=128, learned_sinks=True)  # gpt-oss
DELTA = DeltaNetCase(16, 128, 32, 128)

TOY_FP8 = AttentionCase(16, 2, 1, 4, rotary_dim=4, encoding="fp8", window=20, sinks=3)
TOY_NVFP4 = AttentionCase(32, 2, 1, 4, encoding="nvfp4")
TOY_LATENT = AttentionCase(48, 3, 1, rotary_dim=16, latent=True)
TOY_DELTA = DeltaNetCase(1, 16, 2, 8)
