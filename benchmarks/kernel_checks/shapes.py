"""The layers that are both checked and timed, so that their kernels are compiled once."""

from .attention import Heads
from .states import Delta

WINDOWED = Heads(128, 4, 8, rotary_dim=32, window=1000, sinks=4)
FP8 = Heads(128, 4, 8, encoding="fp8")
NVFP4 = Heads(128, 4, 8, encoding="nvfp4")
LATENT = Heads(576, 16, 1, rotary_dim=64, latent=True)
DELTA = Delta(16, 128, 32, 128)

TOY_FP8 = Heads(16, 2, 1, 4, rotary_dim=4, encoding="fp8", window=20, sinks=3)
TOY_NVFP4 = Heads(32, 2, 1, 4, encoding="nvfp4")
TOY_LATENT = Heads(48, 3, 1, rotary_dim=16, latent=True)
TOY_DELTA = Delta(1, 16, 2, 8)
