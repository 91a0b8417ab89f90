"""The backends, one module each."""

from typing import Protocol

from praxis_cudnn_attn.attention.backends import blockwise, mosaic, splash
from praxis_cudnn_attn.attention.backends.cudnn import backend as cudnn
from praxis_cudnn_attn.attention.kernels import Kernel
from praxis_cudnn_attn.attention.masks.mask import Mask
from praxis_cudnn_attn.attention.types import Operands, Problem, Refusal


class Backend(Protocol):
    def why_not(self, problem: Problem) -> Refusal | None:
        """Why this backend cannot give the exact result, if it cannot."""

    def describe(self, problem: Problem) -> str:
        """The form in which the mask reaches the kernel."""

    def prepare(self, problem: Problem, mask: Mask, operands: Operands) -> Kernel:
        """Both passes for one device's share of the work."""


# Fastest first.
KERNELS: dict[str, Backend] = {
    "cudnn": cudnn,
    "mosaic": mosaic,
    "splash": splash,
    "blockwise": blockwise,
}
