"""The tile sizes of each program. The values are in the tuning files."""

from praxis_cudnn_attn.attention import tuning
from praxis_cudnn_attn.attention.tuning.file import Tilings
from praxis_cudnn_attn.attention.types import Problem

__all__ = ["Tilings", "for_problem"]


def for_problem(problem: Problem) -> Tilings:
    """Those that were fixed when the backend was chosen, or else those that the files give now."""
    tilings = (problem.tuned or tuning.for_problem(problem)).tilings
    assert tilings is not None, "The file for any GPU covers every call that the kernel takes."
    return tilings
