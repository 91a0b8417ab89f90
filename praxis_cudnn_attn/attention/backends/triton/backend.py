"""What the Triton kernel takes: every mask and option, on GPUs from Ampere to Blackwell."""

import importlib
from collections.abc import Iterator

from packaging.version import Version

from praxis_cudnn_attn.attention.backends import base
from praxis_cudnn_attn.attention.backends.triton import launch, translate
from praxis_cudnn_attn.attention.backends.triton.kernel import TritonKernel
from praxis_cudnn_attn.attention.backends.triton.scalars import UnsupportedError
from praxis_cudnn_attn.attention.kernels import Kernel
from praxis_cudnn_attn.attention.masks import Mask
from praxis_cudnn_attn.attention.masks.analysis import Analysis
from praxis_cudnn_attn.attention.parallel.meshes import CHECK_VARIANCE, OutsideVarianceChecks
from praxis_cudnn_attn.attention.types import Problem, Refusal
from praxis_cudnn_attn.compat.private import LOAD_ERRORS

# Older ones leave out barriers before the tensor cores' instructions.
_OLDEST_FOR_BLACKWELL = Version("3.7")
# From this one on, Triton's own choice of PTX is too new for CUDA 12 on every chip.
_WRITES_NEWER_PTX = Version("3.9")
_LARGEST_LATENT = 512


class Triton(base.Backend):
    name = "triton"
    platform = "cuda"
    dtypes = ("bfloat16", "float16", "float32")
    features = frozenset(
        {"bias", "functions", "logit_cap", "dropout", "value_size", "cache", "max_logit"}
    )
    mask_parts = base.POSITIONS | base.DOCUMENTS | {"dense"}
    private_imports = (*launch.PRIVATE_IMPORTS, CHECK_VARIANCE)

    def limits(self, problem: Problem) -> Iterator[Refusal]:
        capability = problem.target.capability
        if capability not in launch.CAPABILITIES:
            known = ", ".join(f"{major}.{minor}" for major, minor in launch.CAPABILITIES)
            yield base.wrong_device(problem, f"a GPU of one of the compute capabilities {known}")
            return
        is_latent = problem.serving.is_latent and problem.value_size <= _LARGEST_LATENT
        if not (is_latent and problem.head_dim - problem.value_size <= 128):
            yield from base.head_limit(problem, 256)
        for function in (problem.formula.score_function, problem.formula.mask_function):
            try:
                if function:
                    translate.translated(function)
            except UnsupportedError as error:
                yield Refusal(f"its kernel cannot take {error}", "write the function without that")
        try:
            launch.library()
        except LOAD_ERRORS as error:
            reason = f"jax-triton does not load ({error})"
            yield base.not_installed(reason, "install the cuda12 or cuda13 extra")
            return
        version = Version(importlib.import_module("triton").__version__)
        if capability[0] == 10 and version < _OLDEST_FOR_BLACKWELL:
            reason = f"Triton {version} has a race on Blackwell"
            yield base.not_installed(reason, f"install Triton {_OLDEST_FOR_BLACKWELL} or newer")
        needs_options = capability[0] >= 10 or version >= _WRITES_NEWER_PTX
        if needs_options and not launch.takes_compiler_options():
            reason = f"with this jax-triton, Triton {version} may write a PTX that JAX cannot read"
            yield base.not_installed(reason, "install jax-triton 0.4.1")

    def branches(self, problem: Problem) -> list[base.Branch]:
        words = "only the tiles that the mask leaves alive"
        if problem.is_decoding:
            words = "decoding: only the live keys, split among programs"
        return [base.Branch(self.name, _kernel, words=(words,))]


BACKEND = Triton()


def _kernel(share: base.Share) -> Kernel:
    tilings, origin = share.tuned.tilings, share.tuned.origin
    assert tilings, "The file for any GPU covers every call that the kernel takes."

    def build(arrays: tuple[Mask, Analysis]) -> Kernel:
        return TritonKernel(share.problem, *arrays, tilings, origin)

    return OutsideVarianceChecks(build, (share.mask, share.analysis))
