"""The interface that every backend implements, and the refusals that several of them share.

A `Backend` answers two questions about a problem while it is traced. `refusals` gives the reasons
why it cannot take the problem. If there are none, `branches` gives its ways to run it. Each
`Branch` can then test a `Share` of the actual data, and build a `Kernel` for it.
"""

import abc
import dataclasses
from collections.abc import Callable, Iterable, Iterator
from typing import ClassVar, NamedTuple

import jax
from jax import Array

from praxis_cudnn_attn.attention import masks
from praxis_cudnn_attn.attention.kernels import Kernel, Prepare
from praxis_cudnn_attn.attention.masks import Mask
from praxis_cudnn_attn.attention.masks.analysis import Analysis
from praxis_cudnn_attn.attention.masks.documents import Documents
from praxis_cudnn_attn.attention.tuning import Tuned
from praxis_cudnn_attn.attention.types import Operands, Problem, Refusal
from praxis_cudnn_attn.compat.private import SUPPORTED_VERSIONS, Private, first_missing

# JAX's own function. It is saved on import, since a user may later replace it with ours.
JAX_ATTENTION = jax.nn.dot_product_attention

# Groups of `Mask`'s fields, for `Backend.mask_parts`. They are spelt out, so that no backend claims
# to read a new field until someone adds it here.
POSITIONS = frozenset({"causal", "window", "prefix", "q_offset"})
DOCUMENTS = frozenset({"segment_ids", "kv_segment_ids", "q_padding", "kv_padding", "kv_lengths"})

_DEVICE_DESCRIPTIONS = {"cuda": "an NVIDIA GPU", "tpu": "a TPU"}


class Share(NamedTuple):
    """The data that one kernel is built for: a device's share of a call, or a part of that.

    Read sizes from `operands`, and the mask's parts from `mask`. Under `vmap`, on a ring, and where
    the compiler divides the work, they are not those of `problem`.
    """

    problem: Problem
    tuned: Tuned
    mask: Mask
    analysis: Analysis
    operands: Operands
    prepare: Prepare  # builds the route's kernel for a part, if a kernel cuts its share up
    is_one_of_several: bool  # whether the program holds other branches too

    def documents(self, causal: bool) -> Documents:
        """Reads the mask, without its window, as documents that all are or all are not causal."""
        return self.analysis.as_documents(self.mask, causal=causal)

    def unused_keys(self) -> Array | None:
        """Returns `[#B,#N,S]` flags for the keys that no query sees, or None if there are none."""
        return self.analysis.unused_keys(self.mask)


@dataclasses.dataclass(frozen=True)
class Branch:
    """One way to run a call on a backend, such as cuDNN on packed rows.

    A branch is part of `jit`'s cache key, and its functions are compared by identity. So they must
    be defined once, such as at the top level of a module, and not anew for each call.

    Attributes:
      backend: The name of the backend whose kernel it builds.
      kernel: Builds that kernel, once for each pass.
      fits: Whether the kernel is exact on this data. A plain bool settles that while tracing.
        None if it takes any data.
      label: The name that sets it apart from its backend's other branches, in reports.
      words: Phrases that tell the log how the mask reaches the kernel.
      most_documents: How many documents it takes for each row, on average. None for any number.
      refusal: Why it must be left out, although its backend takes the problem.
      is_built_early: Whether `kernel` runs before the switch, and not inside the branch.
      has_no_empty_query: Whether it fits only data in which every query sees a key.
    """

    backend: str
    kernel: Callable[[Share], Kernel] = dataclasses.field(repr=False)
    fits: Callable[[Share], Array | bool] | None = dataclasses.field(default=None, repr=False)
    label: str = ""
    # The next three follow from the problem, so they need not be part of any cache's key.
    words: tuple[str, ...] = dataclasses.field(default=(), compare=False, repr=False)
    most_documents: int | None = dataclasses.field(default=None, compare=False, repr=False)
    refusal: Refusal | None = dataclasses.field(default=None, compare=False, repr=False)
    is_built_early: bool = dataclasses.field(default=False, repr=False)
    has_no_empty_query: bool = dataclasses.field(default=False, repr=False)

    def __str__(self) -> str:
        return f"{self.backend} {self.label}".rstrip()


class Backend(abc.ABC):
    """One library's attention. It is never given anything that it does not declare.

    A fused backend supplies two passes around a log-sum-exp, and builds no T×S array of logits.
    Gradients, the extra logit, meshes, `vmap` and remat are all added around those two passes.

    A key or value may hold anything, even NaN, if no query of its key head sees it. A backend must
    keep that out of its results: see `analysis.find_unused_keys`.

    Attributes:
      name: Its key in the list of backends.
      platform: JAX's name for the devices that it runs on, or None for any.
      dtypes: The dtypes of queries that it takes, the usual one first; or None for any.
      features: Which of the following it supports. The extra logit needs nothing from a backend.
        "bias", "logit_cap" and "dropout".
        "functions": score and mask functions. Without it, a compact bias comes as an array.
        "value_size": values of another size than the keys. Without it, both are padded to one size.
        "cache": keys and values in their own dtype or in any `Cache`, which it reads in place.
        "max_logit": the peak of its log-sum-exp is the largest logit.
        "symbolic_batch": a batch whose size is symbolic, as under `jax.export`.
      mask_parts: The fields of `Mask` that it reads. None, which only a backend that is not fused
        may declare, means that it calls `to_dense` on the whole mask, and so follows any field.
        `mask_mod` is never listed: it arrives as `Formula.mask_function`, and needs "functions".
      private_imports: The private names of other libraries that it needs. It refuses every problem
        if one of them has moved.
      skips_hidden_tiles: Whether a mask that hides everything costs it next to nothing.
      is_fused: Whether it has kernels. One that does not builds the whole matrix of logits.
    """

    name: ClassVar[str]
    platform: ClassVar[str | None] = None
    dtypes: ClassVar[tuple[str, ...] | None] = None
    features: ClassVar[frozenset[str]] = frozenset()
    mask_parts: ClassVar[frozenset[str] | None] = frozenset()
    private_imports: ClassVar[tuple[Private, ...]] = ()
    skips_hidden_tiles: ClassVar[bool] = True
    is_fused: ClassVar[bool] = True

    def __str__(self) -> str:
        return self.name

    def as_received(self, problem: Problem) -> Problem:
        """Returns the problem as this backend would get it, adapted to its `features`."""
        if problem.has_compact_bias and "functions" not in self.features:
            formula = dataclasses.replace(problem.formula, score_function=None)
            problem = dataclasses.replace(
                problem, formula=formula, has_bias=True, has_compact_bias=False
            )
        if problem.value_dim and "value_size" not in self.features:
            size = max(problem.head_dim, problem.value_dim)
            problem = dataclasses.replace(problem, head_dim=size, value_dim=None)
        if not (problem.has_cache and "cache" in self.features):
            problem = dataclasses.replace(problem, cache_dtypes=None)
        return problem

    def refusals(self, problem: Problem) -> list[Refusal]:
        """Returns the reasons why this backend cannot give the exact result. Empty if it can."""
        if self.platform and self.platform != problem.target.platform:
            needed = _DEVICE_DESCRIPTIONS.get(self.platform, self.platform)
            return [wrong_device(problem, needed)]
        if self.is_fused and self._has_unsupported_symbolic_size(problem):
            return [Refusal("a size is symbolic", "export with fixed sizes", about="export")]

        refusals = [*self._undeclared_needs(problem), *self.limits(problem)]

        # Looking up a private name imports its library. Only `limits` knows how to load that
        # safely, and it has not done so if it objects to the device or to the installation.
        is_loaded = all(refusal.about not in ("device", "installation") for refusal in refusals)
        if is_loaded:
            missing = first_missing(self.private_imports)
            if missing:
                refusals.append(not_installed(f"{missing} cannot be imported"))
        return refusals

    def limits(self, problem: Problem) -> Iterable[Refusal]:
        """Returns any refusals that the class's attributes cannot express, such as of a size."""
        return ()

    @abc.abstractmethod
    def branches(self, problem: Problem) -> Iterable[Branch]:
        """Returns the ways to run a problem that it takes. The first that fits the data runs."""

    def _has_unsupported_symbolic_size(self, problem: Problem) -> bool:
        sizes = [problem.q_len, problem.kv_len, problem.heads, problem.head_dim]
        if "symbolic_batch" not in self.features:
            sizes.append(problem.batch)
        return any(jax.export.is_symbolic_dim(size) for size in sizes)

    def _undeclared_needs(self, problem: Problem) -> Iterator[Refusal]:
        """Yields a refusal for each feature, dtype or mask field that the backend lacks."""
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
        if problem.is_served and "cache" not in self.features:
            form = "page table" if problem.page_size else "scales, latent cache or mixed batch"
            yield Refusal(f"it takes no {form}", about="decoding")

        if self.dtypes and problem.dtype.name not in self.dtypes:
            yield _wrong_dtype(problem, self.dtypes)
        if self.mask_parts is not None:
            for part in sorted(masks.parts(problem.mask) - self.mask_parts):
                yield Refusal(f"it does not read Mask.{part}")


def wrong_device(problem: Problem, needed: str) -> Refusal:
    """Returns the refusal of a backend that needs another device, such as "a TPU"."""
    reason = f"it needs {needed}, and the device is {problem.target}"
    return Refusal(reason, "run on one", about="device")


def not_installed(reason: str, remedy: str = SUPPORTED_VERSIONS) -> Refusal:
    """Returns the refusal for a library or tool that is missing, broken or of the wrong version."""
    return Refusal(reason, remedy, about="installation")


def head_limit(problem: Problem, limit: int) -> Iterator[Refusal]:
    """Yields a refusal if the head size of the keys or of the values is over `limit`."""
    size = max(problem.head_dim, problem.value_size)
    if size > limit:
        reason = f"its head size is at most {limit} on {problem.target.name}, not {size}"
        remedy = "use backend='blockwise', which takes any size"
        if problem.head_dim > problem.value_size and not problem.serving.is_latent:
            remedy += ", or if the values are the start of each key, pass value=None and value_size"
        yield Refusal(reason, remedy)


def no_query_offset(problem: Problem) -> Iterator[Refusal]:
    """Yields a refusal if the mask has a query offset, for a backend that cannot apply one."""
    if problem.mask.q_offset is None:
        return
    if problem.on_ring:
        reason = "it cannot offset the queries, as this mask needs on a ring of devices"
        yield Refusal(reason, "use a mesh that divides the heads")
    else:
        yield Refusal("it cannot offset the queries by Mask.q_offset")


def _wrong_dtype(problem: Problem, dtypes: tuple[str, ...]) -> Refusal:
    """Returns the refusal of a dtype, with a remedy that depends on where the dtype came from."""
    takes = f"it takes only {' or '.join(dtypes)}"
    if problem.options.attention_dtype is not None:  # casting the inputs would change nothing
        reason = f"{takes}, and attention_dtype is {problem.dtype}"
        return Refusal(reason, f"set attention_dtype to {dtypes[0]}", changes_maths=True)
    reason = f"{takes}, and the inputs are {problem.dtype}"
    return Refusal(reason, f"cast the inputs to {dtypes[0]}", changes_maths=True, about="dtype")
