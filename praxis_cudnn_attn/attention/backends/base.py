"""What a backend is, and the refusals that follow from what it declares."""

import abc
from collections.abc import Iterable, Iterator
from typing import ClassVar

import jax
from jax import Array

from praxis_cudnn_attn.attention import backends, masks
from praxis_cudnn_attn.attention.kernels import Kernel
from praxis_cudnn_attn.attention.masks import Mask
from praxis_cudnn_attn.attention.types import BY_CHOICE, Operands, Problem, Refusal
from praxis_cudnn_attn.compat.private import SUPPORTED_VERSIONS, Private, first_missing

ANOTHER_BACKEND = "use backend='auto'"

# Taken as the package's function loads, since a user may then put that function in its place.
JAX_ATTENTION = jax.nn.dot_product_attention

# Spelt out, so that a field that is added to `Mask` joins no backend until someone adds it here.
POSITIONS = frozenset({"causal", "window", "prefix", "q_offset"})
DOCUMENTS = frozenset({"segment_ids", "kv_segment_ids", "q_padding", "kv_padding"})

_PLATFORMS = {"cuda": "an NVIDIA GPU", "tpu": "a TPU"}


class Backend(abc.ABC):
    """One way to compute attention. Whatever it does not declare, it is never given.

    Attributes:
      platform: JAX's name for the devices that it runs on, or None for any.
      dtypes: The dtypes of queries that it takes, the usual one first; or None for any.
      features: What it takes, of "bias", "logit_cap", "dropout", and "symbolic_batch", as
        `jax.export` has. Without "distance_bias" it gets such a bias as an array, and without
        "value_size" all heads padded to one size. The extra logit needs nothing from a backend.
      mask_parts: The fields of `Mask` that it reads. None, which only a backend that is not fused
        may declare, means that it calls `to_dense` on the whole mask, and so follows any field.
      private_imports: It declines if one of these has moved.
      skips_hidden_tiles: Whether a mask that hides everything costs it next to nothing.
    """

    platform: ClassVar[str | None] = None
    dtypes: ClassVar[tuple[str, ...] | None] = None
    features: ClassVar[frozenset[str]] = frozenset()
    mask_parts: ClassVar[frozenset[str] | None] = frozenset()
    private_imports: ClassVar[tuple[Private, ...]] = ()
    skips_hidden_tiles: ClassVar[bool] = False

    @abc.abstractmethod
    def describe(self, problem: Problem) -> str:
        """How the mask reaches the kernel, in a few words for the log."""

    def refusals(self, problem: Problem) -> list[Refusal]:
        """Every reason why this backend cannot give the exact result. Empty if it can."""
        if self.platform and self.platform != problem.target.platform:
            return [wrong_device(problem, _PLATFORMS.get(self.platform, self.platform))]
        sizes = problem.q_len, problem.kv_len, problem.heads, problem.head_dim
        sizes += () if "symbolic_batch" in self.features else (problem.batch,)  # type: ignore[assignment]
        if isinstance(self, FusedBackend) and any(map(jax.export.is_symbolic_dim, sizes)):
            return [Refusal("a size is symbolic", "export with fixed sizes", about="export")]
        found = [*self._undeclared(problem), *self.limits(problem)]
        # Only `limits` knows how to load a library safely, and on a wrong device it does not.
        is_loaded = all(refusal.about not in ("device", "installation") for refusal in found)
        if is_loaded and (name := first_missing(self.private_imports)):
            found.append(not_installed(f"{name} cannot be imported"))
        return found

    def limits(self, problem: Problem) -> Iterable[Refusal]:
        """The refusals that the attributes above cannot express."""
        return ()

    def why_auto_passes(self, problem: Problem) -> Refusal | None:
        """Why `auto` prefers a later backend, although this one would be exact."""
        return None

    def why_packed_rows_leave(self, problem: Problem) -> Refusal | None:
        """Why, where `problem.hands_over`, ordinary packed rows will run on the fallback."""
        return None

    def temporary_bytes(self, problem: Problem) -> int:
        """The most that both passes take on a GPU, beside their inputs and results.

        `auto` passes over a backend for which that is more than stock's: see `memory`.
        """
        return 0

    def logits_computed(self, problem: Problem, mask: Mask, operands: Operands) -> dict[str, Array]:
        """For one head, by the name of each sweep. Empty if the backend's tiles are not known."""
        return {}

    def _undeclared(self, problem: Problem) -> Iterator[Refusal]:
        formula = problem.formula
        if problem.has_bias and "bias" not in self.features:
            yield Refusal("it takes no bias", "pass none", changes_maths=True, about="bias")
        if formula.logit_cap and "logit_cap" not in self.features:
            reason = f"it has no logit cap, and the model's is {formula.logit_cap:g}"
            yield Refusal(reason, "pass logit_cap=None", changes_maths=True, about="logit_cap")
        if formula.dropout_rate and "dropout" not in self.features:
            reason = "its dropout cannot follow JAX's random keys"
            yield Refusal(reason, "pass dropout_rate=0", changes_maths=True, about="dropout")
        if self.dtypes and problem.dtype.name not in self.dtypes:
            reason = f"it takes only {' or '.join(self.dtypes)}, and the inputs are {problem.dtype}"
            remedy = f"cast the inputs to {self.dtypes[0]}"
            yield Refusal(reason, remedy, changes_maths=True, about=self.dtypes[0])
        if self.mask_parts is not None:
            for part in sorted(masks.parts(problem.mask) - self.mask_parts):
                yield Refusal(f"it does not read Mask.{part}", ANOTHER_BACKEND, about=part)


class FusedBackend(Backend):
    """A backend that is two passes around a log-sum-exp, and builds no T×S array of logits.

    Gradients, the extra logit, meshes, `vmap` and remat are all added around those two passes.

    Attributes:
      takes_any_data: Whether one kernel serves every mask, whatever its arrays hold. Such a
        backend can be the fallback of one whose kernels need a particular shape of mask.
    """

    takes_any_data: ClassVar[bool] = False

    @abc.abstractmethod
    def prepare(self, problem: Problem, mask: Mask, operands: Operands) -> Kernel:
        """The kernel for one device's share of a call that this backend has not refused.

        It is called once for each pass. Read sizes from `operands`: under `vmap`, and where the
        compiler divides the work, they are not those of `problem`.
        """


def prepare_fallback(problem: Problem, mask: Mask, operands: Operands) -> Kernel:
    """An exact kernel for data that the chosen backend has no kernel for."""
    assert problem.fallback is not None
    backend = backends.get(problem.fallback)
    assert isinstance(backend, FusedBackend)
    return backend.prepare(problem, mask, operands)


def by_choice(reason: str, name: str) -> Refusal:
    return Refusal(reason, f"use backend={name!r} to run on it anyway", about=BY_CHOICE)


def wrong_device(problem: Problem, needed: str) -> Refusal:
    reason = f"it needs {needed}, and the device is {problem.target}"
    return Refusal(reason, f"run on one, or {ANOTHER_BACKEND}", about="device")


def not_installed(reason: str, remedy: str = SUPPORTED_VERSIONS) -> Refusal:
    return Refusal(reason, remedy, about="installation")


def head_limit(problem: Problem, limit: int) -> Iterator[Refusal]:
    if (size := max(problem.head_dim, problem.value_size)) > limit:
        reason = f"its head size is at most {limit} on {problem.target.name}, not {size}"
        yield Refusal(reason, "use more, smaller heads", changes_maths=True, about="head size")


def no_query_offset(problem: Problem) -> Iterator[Refusal]:
    if problem.mask.q_offset is not None:
        yield Refusal(
            "it cannot offset the queries, as Mask.q_offset or a window on a ring of devices does",
            f"{ANOTHER_BACKEND}, or use a mesh that divides the heads",
            about="q_offset",
        )
