"""What the Triton kernel takes: every mask and option, on any GPU from Ampere on."""

import importlib
from collections.abc import Iterator

from jax import Array
from packaging.version import Version

from praxis_cudnn_attn.attention.backends import base
from praxis_cudnn_attn.attention.backends.triton import launch, tiles
from praxis_cudnn_attn.attention.backends.triton.kernel import TritonKernel
from praxis_cudnn_attn.attention.kernels import Kernel
from praxis_cudnn_attn.attention.masks import Mask, analysis
from praxis_cudnn_attn.attention.parallel.meshes import CHECK_VARIANCE, OutsideVarianceChecks
from praxis_cudnn_attn.attention.types import Operands, Problem, Refusal

# Older ones leave out barriers before the tensor cores' instructions.
_OLDEST_FOR_BLACKWELL = Version("3.7")


class Triton(base.FusedBackend):
    platform = "cuda"
    dtypes = ("bfloat16", "float16", "float32")
    features = frozenset({"bias", "distance_bias", "logit_cap", "dropout", "value_size"})
    mask_parts = base.POSITIONS | base.DOCUMENTS | {"dense"}
    private_imports = (*launch.PRIVATE_IMPORTS, CHECK_VARIANCE)
    takes_any_data = skips_hidden_tiles = True

    def limits(self, problem: Problem) -> Iterator[Refusal]:
        if problem.target.capability < (8, 0):
            yield base.wrong_device(problem, "an NVIDIA GPU, Ampere or newer")
            return
        yield from base.head_limit(problem, 256)
        try:
            launch.library()
        except (ImportError, AttributeError) as error:  # the second, beside another JAX
            reason = f"jax-triton does not load ({error})"
            yield base.not_installed(reason, "install the cuda12 or cuda13 extra")
            return
        version = Version(importlib.import_module("triton").__version__)
        if problem.target.capability[0] == 10 and version < _OLDEST_FOR_BLACKWELL:
            reason = f"Triton {version} has a race on Blackwell"
            yield base.not_installed(reason, f"install Triton {_OLDEST_FOR_BLACKWELL} or newer")

    def describe(self, problem: Problem) -> str:
        return "only the tiles that the mask leaves alive"

    def prepare(self, problem: Problem, mask: Mask, operands: Operands) -> Kernel:
        tilings, mask = tiles.for_problem(problem), analysis.analysed(mask, operands.extent)
        return OutsideVarianceChecks(lambda mask: TritonKernel(problem, mask, tilings), mask)

    def logits_computed(self, problem: Problem, mask: Mask, operands: Operands) -> dict[str, Array]:
        return TritonKernel(problem, mask, tiles.for_problem(problem)).visited_logits(operands)


BACKEND = Triton()
