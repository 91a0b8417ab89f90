"""The backends, one module each."""

from typing import Protocol

from praxis_cudnn_attn.attention.backends import blockwise, mosaic, splash
from praxis_cudnn_attn.attention.backends.cudnn import backend as cudnn
from praxis_cudnn_attn.attention.kernels import Form
from praxis_cudnn_attn.attention.masks.mask import Mask
from praxis_cudnn_attn.attention.types import Operands, Problem, Refusal


class Kernel(Protocol):
    def why_not(self, problem: Problem) -> Refusal | None:
        """Why this backend cannot give the exact result, if it cannot."""

    def describe(self, problem: Problem) -> str:
        """The form in which the mask reaches the kernel."""

    def prepare(self, problem: Problem, mask: Mask, x: Operands) -> Form:
        """Both passes for one device's share of the work."""


# Fastest first.
KERNELS: dict[str, Kernel] = {
    "cudnn": cudnn,
    "mosaic": mosaic,
    "splash": splash,
    "blockwise": blockwise,
}
