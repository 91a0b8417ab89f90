"""The backends, one module each."""

from typing import Protocol

from praxis_cudnn_attn.kernels import blockwise, cudnn, mosaic, splash
from praxis_cudnn_attn.kernels.forms import Form
from praxis_cudnn_attn.masks import Mask
from praxis_cudnn_attn.problem import Operands, Problem, Refusal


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
