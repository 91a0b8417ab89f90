"""What a backend is, the refusals that follow from what it declares, and a call's route."""

import abc
import dataclasses
from collections.abc import Iterable, Iterator
from typing import ClassVar

import jax
from jax import Array

from praxis_cudnn_attn.attention import masks
from praxis_cudnn_attn.attention.kernels import Counted, Kernel, Launch
from praxis_cudnn_attn.attention.masks import Mask
from praxis_cudnn_attn.attention.tuning import Tuned
from praxis_cudnn_attn.attention.types import Operands, Problem, Refusal
from praxis_cudnn_attn.compat.private import SUPPORTED_VERSIONS, Private, first_missing

# Taken as the package's function loads, since a user may then put that function in its place.
JAX_ATTENTION = jax.nn.dot_product_attention

# Spelt out, so that a field that is added to `Mask` joins no backend until someone adds it here.
POSITIONS = frozenset({"causal", "window", "prefix", "q_offset"})
DOCUMENTS = frozenset({"segment_ids", "kv_segment_ids", "q_padding", "kv_padding", "kv_lengths"})

_PLATFORMS = {"cuda": "an NVIDIA GPU", "tpu": "a TPU"}


class Backend(abc.ABC):
    """One way to compute attention. Whatever it does not declare, it is never given.

    Attributes:
      name: Its key in the table of backends.
      platform: JAX's name for the devices that it runs on, or None for any.
      dtypes: The dtypes of queries that it takes, the usual one first; or None for any.
      features: What it takes, of these. The extra logit needs nothing from a backend.
        "bias", "logit_cap" and "dropout".
        "functions", of the score or the mask. Without it, a compact bias comes as an array.
        "value_size", apart from the keys'. Without it, all heads are padded to one size.
        "cache": keys and values in their own dtype or in pages, which it reads in place.
        "max_logit": the peak of its log-sum-exp is the largest logit.
        "symbolic_batch", as `jax.export` has.
      mask_parts: The fields of `Mask` that it reads. None, which only a backend that is not fused
        may declare, means that it calls `to_dense` on the whole mask, and so follows any field.
      private_imports: It declines if one of these has moved.
      skips_hidden_tiles: Whether a mask that hides everything costs it next to nothing.
    """

    name: ClassVar[str]
    platform: ClassVar[str | None] = None
    dtypes: ClassVar[tuple[str, ...] | None] = None
    features: ClassVar[frozenset[str]] = frozenset()
    mask_parts: ClassVar[frozenset[str] | None] = frozenset()
    private_imports: ClassVar[tuple[Private, ...]] = ()
    skips_hidden_tiles: ClassVar[bool] = False

    def __str__(self) -> str:
        return self.name

    @abc.abstractmethod
    def describe(self, route: "Route") -> str:
        """How the mask reaches the kernel, in a few words for the log."""

    def as_served(self, problem: Problem) -> Problem:
        """The problem in the form that this backend gets it: see `features`."""
        if problem.has_compact_bias and "functions" not in self.features:
            formula = dataclasses.replace(problem.formula, score_function=None)
            problem = dataclasses.replace(
                problem, formula=formula, has_bias=True, has_compact_bias=False
            )
        if problem.value_dim and "value_size" not in self.features:
            size = max(problem.head_dim, problem.value_dim)
            problem = dataclasses.replace(problem, head_dim=size, value_dim=None)
        return problem

    def refusals(self, problem: Problem) -> list[Refusal]:
        """Every reason why this backend cannot give the exact result. Empty if it can."""
        if self.platform and self.platform != problem.target.platform:
            return [wrong_device(problem, _PLATFORMS.get(self.platform, self.platform))]
        sizes = problem.q_len, problem.kv_len, problem.heads, problem.head_dim
        sizes += () if "symbolic_batch" in self.features else (problem.batch,)  # type: ignore[assignment]
        if isinstance(self, FusedBackend) and any(map(jax.export.is_symbolic_dim, sizes)):
            return [Refusal("a size is symbolic", "export with fixed sizes")]
        found = [*self._undeclared(problem), *self.limits(problem)]
        # Only `limits` knows how to load a library safely, and on a wrong device it does not.
        is_loaded = all(refusal.about not in ("device", "installation") for refusal in found)
        if is_loaded and (name := first_missing(self.private_imports)):
            found.append(not_installed(f"{name} cannot be imported"))
        return found

    def limits(self, problem: Problem) -> Iterable[Refusal]:
        """The refusals that the attributes above cannot express."""
        return ()

    def why_unsuited(self, problem: Problem) -> Refusal | None:
        """Why it is not made for this kind of call. `auto` then asks it nothing more."""
        return None

    def why_auto_skips(self, route: "Route") -> Refusal | None:
        """Why `auto` prefers a later backend, although this one would be exact."""
        return None

    def why_packed_rows_leave(self, route: "Route") -> Refusal | None:
        """Why, where `route.prefers_fallback`, ordinary packed rows will run on the fallback."""
        return None

    def temporary_bytes(self, route: "Route") -> int:
        """The most that both passes take on a GPU, beside their inputs and results.

        `auto` skips a backend for which that is more than stock's: see `memory`.
        """
        return 0

    def logits_computed(self, route: "Route", mask: Mask, operands: Operands) -> dict[str, Array]:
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
        if (formula.score_function or formula.mask_function) and "functions" not in self.features:
            yield Refusal("it takes no mask or score function", about="functions")
        if formula.returns_max_logit and "max_logit" not in self.features:
            yield Refusal("it does not give the largest logit", about="functions")
        if problem.page_size and "cache" not in self.features:
            yield Refusal("it takes no page table", about="decoding")
        if self.dtypes and problem.dtype.name not in self.dtypes:
            yield _wrong_dtype(problem, self.dtypes)
        if self.mask_parts is not None:
            for part in sorted(masks.parts(problem.mask) - self.mask_parts):
                yield Refusal(f"it does not read Mask.{part}")


class FusedBackend(Backend):
    """A backend that is two passes around a log-sum-exp, and builds no T×S array of logits.

    Gradients, the extra logit, meshes, `vmap` and remat are all added around those two passes.
    The keys in `masks.unused_keys` may hold anything, NaN too, and that must change no result.

    Attributes:
      takes_any_data: Whether one kernel serves every mask, whatever its arrays hold. Such a
        backend can be the fallback of one whose kernels need a particular shape of mask.
    """

    takes_any_data: ClassVar[bool] = False

    def why_unsuited(self, problem: Problem) -> Refusal | None:
        if problem.has_cache and "cache" not in self.features:
            return Refusal("it is not made for decoding", about="decoding")
        return None

    @abc.abstractmethod
    def prepare(self, route: "Route", mask: Mask, operands: Operands) -> Kernel:
        """The kernel for one device's share of a call that this backend has not refused.

        It is called once for each pass. Read sizes from `operands`: under `vmap`, and where the
        compiler divides the work, they are not those of `route.problem`.
        """


@dataclasses.dataclass(frozen=True)
class Route:
    """The backends that a call's program holds. Its data decides between them, at each step.

    Attributes:
      problem: As `first` gets it.
      first: The backend that prepares the kernel.
      tuned: What the tuning files set for this call.
      fallback: The backend for data that `first` has no kernel for, if there can be such data.
      prefers_fallback: Whether the fallback also gets the data for which `first` would need several
        calls, or would visit hidden tiles. `auto` sets it if the fallback is made for this device.
    """

    problem: Problem
    first: Backend
    tuned: Tuned
    fallback: FusedBackend | None = None
    prefers_fallback: bool = False

    @property
    def is_fused(self) -> bool:
        return isinstance(self.first, FusedBackend)

    @property
    def reads_cache_in_place(self) -> bool:
        return self.problem.has_cache and "cache" in self.first.features

    @property
    def backends(self) -> tuple[Backend, ...]:
        return (self.first, self.fallback) if self.fallback else (self.first,)

    def prepare(self, mask: Mask, operands: Operands) -> Kernel:
        assert isinstance(self.first, FusedBackend)
        return self.first.prepare(self, mask, operands)

    def prepare_fallback(self, mask: Mask, operands: Operands) -> Kernel:
        assert self.fallback is not None
        return Counted(self.fallback.prepare(self, mask, operands), Launch(self.fallback.name))

    def with_problem(self, problem: Problem) -> "Route":
        """The same backends, for a problem of another size."""
        return dataclasses.replace(self, problem=problem)


def by_choice(reason: str, name: str) -> Refusal:
    return Refusal(reason, f"use backend={name!r} to run on it anyway", about="choice")


def wrong_device(problem: Problem, needed: str) -> Refusal:
    reason = f"it needs {needed}, and the device is {problem.target}"
    return Refusal(reason, "run on one", about="device")


def not_installed(reason: str, remedy: str = SUPPORTED_VERSIONS) -> Refusal:
    return Refusal(reason, remedy, about="installation")


def head_limit(problem: Problem, limit: int) -> Iterator[Refusal]:
    if (size := max(problem.head_dim, problem.value_size)) > limit:
        reason = f"its head size is at most {limit} on {problem.target.name}, not {size}"
        yield Refusal(reason, "use more, smaller heads", changes_maths=True)


def no_query_offset(problem: Problem) -> Iterator[Refusal]:
    if problem.mask.q_offset is None:
        return
    if problem.on_ring:
        reason = "it cannot offset the queries, as this mask needs on a ring of devices"
        yield Refusal(reason, "use a mesh that divides the heads")
    else:
        yield Refusal("it cannot offset the queries by Mask.q_offset")


def _wrong_dtype(problem: Problem, dtypes: tuple[str, ...]) -> Refusal:
    takes = f"it takes only {' or '.join(dtypes)}"
    if problem.options.attention_dtype is not None:  # casting the inputs would change nothing
        reason = f"{takes}, and attention_dtype is {problem.dtype}"
        return Refusal(reason, f"set attention_dtype to {dtypes[0]}", changes_maths=True)
    reason = f"{takes}, and the inputs are {problem.dtype}"
    return Refusal(reason, f"cast the inputs to {dtypes[0]}", changes_maths=True, about="dtype")
