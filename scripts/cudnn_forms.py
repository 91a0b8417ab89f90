"""Collects the calls that the package sends to cuDNN, by tracing it over a spread of inputs."""

import contextlib
import dataclasses
import itertools
import json
from collections.abc import Iterator
from typing import Any, NamedTuple
from unittest import mock

import jax
import jax.extend.core
import jax.numpy as jnp

from praxis_cudnn_attn.attention import backend_list, masks, selection
from praxis_cudnn_attn.attention.api import dot_product_attention
from praxis_cudnn_attn.attention.backends.cudnn import handler
from praxis_cudnn_attn.attention.masks import Mask
from praxis_cudnn_attn.simulation import targets


class Sizes(NamedTuple):
    """The sizes and the dtype of one attention call."""

    batch: int
    q_len: int
    kv_len: int
    heads: int
    kv_heads: int
    head_dim: int
    dtype: str = "bfloat16"

    def __str__(self) -> str:
        return "B={} T={} S={} N={} K={} H={} {}".format(*self)


@dataclasses.dataclass(frozen=True)
class Form:
    """All that XLA tells cuDNN about one of JAX's calls, apart from the scale."""

    backward: bool
    sizes: Sizes
    causal: bool = False
    padded: bool = False
    window: int | None = None
    bias: tuple[int, ...] | None = None
    bias_gradient: bool = False

    @property
    def kind(self) -> str:
        """The parts of its mask and bias, in words."""
        features = {
            "causal": self.causal,
            "window": self.window,
            "padded": self.padded,
            "bias": self.bias,
        }
        return " ".join(name for name, present in features.items() if present) or "no mask"

    def __str__(self) -> str:
        words = ["backward" if self.backward else "forward", self.kind, str(self.sizes)]
        if self.window:
            words.append(f"window {self.window}")
        if self.bias:
            words.append(f"bias {list(self.bias)}")
        if self.bias_gradient:
            words.append("with its gradient")
        return ", ".join(words)


@dataclasses.dataclass(frozen=True)
class GraphCall:
    """A call of our handler."""

    description: str  # of its graph, as JSON
    workspace: int  # the bytes that the program gives it

    @property
    def backward(self) -> bool:
        """Whether it is the backward pass."""
        return '"d_out"' in self.description

    @property
    def with_flags(self) -> str | None:
        """The description of the same call with no cap, and its mask as flags.

        It is None if this call already has that form.
        """
        graph = json.loads(self.description)
        if "score" not in graph:
            return None
        last_step = graph.pop("score")[-1]
        graph.pop("score_gradient", None)
        band = {name: last_step[name] for name in ("causal", "window") if name in last_step}
        flags = {"lengths": '"q_lengths"' in self.description, "causal": False} | band
        return json.dumps(graph | {"flags": flags})

    @property
    def kind(self) -> str:
        """The features of its graph, in words."""
        marks = {"capped": '"score"', "packed": '"q_offsets"', "window": '"window"'}
        return "graph: " + " ".join(name for name in marks if marks[name] in self.description)

    def __str__(self) -> str:
        return f"{'backward' if self.backward else 'forward'}, {self.kind}"


@dataclasses.dataclass(frozen=True)
class Options:
    """A call's mask and bias, at any size. Axes are named by letter, and 1 is broadcast."""

    causal: bool = False
    window: masks.Window | None = None
    arrays: tuple[str, ...] = ()  # fields of Mask
    dense: str | None = None
    bias: str | None = None
    max_segments: int | None = None
    logit_cap: float | None = None

    def __str__(self) -> str:
        return ", ".join(f"{name}={value}" for name, value in vars(self).items() if value)


_PADDING = ("q_padding", "kv_padding")
_SEGMENTS = ("segment_ids", "kv_segment_ids")

OPTIONS = (
    Options(),
    Options(causal=True),
    Options(arrays=_PADDING),
    Options(causal=True, arrays=_SEGMENTS),
    Options(causal=True, arrays=_SEGMENTS, logit_cap=50),
    Options(arrays=_SEGMENTS + _PADDING, max_segments=2, logit_cap=50),
    Options(causal=True, window=(63, 0), arrays=_SEGMENTS, max_segments=1024, logit_cap=50),
    Options(causal=True, window=(0, 0)),
    Options(causal=True, window=(4095, 0), arrays=_SEGMENTS + _PADDING),
    Options(window=(7, 5)),
    Options(causal=True, arrays=("prefix",)),
    Options(causal=True, arrays=("q_offset",), dense="b1ts"),
    Options(dense="b1ts"),
    Options(dense="1nts"),
    Options(causal=True, window=(7, 0), dense="11ts"),
    Options(causal=True, arrays=_PADDING, bias="1nts"),
    *(
        Options(causal=causal, bias=f"{batch}{heads}ts")
        for causal, batch, heads in itertools.product((False, True), "1b", "1n")
    ),
)

SIZES = (
    Sizes(2, 2048, 2048, 16, 16, 128),
    Sizes(2, 2048, 2048, 16, 4, 64, "float16"),
    Sizes(3, 333, 333, 6, 1, 20),
    Sizes(2, 192, 192, 2, 2, 8, "float16"),
    Sizes(2, 100, 1001, 8, 2, 72),
    Sizes(2, 1001, 100, 8, 8, 120, "float16"),
    Sizes(1, 1, 1, 1, 1, 1),
    Sizes(2, 1, 512, 8, 2, 128),
    Sizes(2, 512, 1, 4, 4, 64),
    # Either side of each limit on the head size.
    Sizes(2, 512, 512, 4, 2, 129),
    Sizes(2, 512, 512, 4, 4, 192, "float16"),
    Sizes(2, 512, 512, 4, 2, 256),
    Sizes(2, 512, 512, 4, 4, 257),
    # More sequences than one side of a CUDA grid holds.
    Sizes(2**16 + 1, 16, 16, 2, 2, 64),
    Sizes(1, 2**17, 2**17, 16, 2, 128, "float16"),
    # Under, at and over 2³¹ elements.
    Sizes(1, 2**20, 2**20, 2, 2, 128),
    Sizes(1, 2**20, 2**20, 16, 16, 128),
    Sizes(2, 2**20, 2**20, 32, 8, 128),
)


def collect(chip: str, sizes: Sizes) -> dict[Form | GraphCall, Options]:
    """Returns each call that these sizes can lead to on `chip`, with options that lead to it."""
    calls: dict[Form | GraphCall, Options] = {}
    # The fallback sends cuDNN nothing. Triton would be compiled for each call, and cannot launch a
    # program for every tile of the largest biases here, which no memory could hold.
    without_triton = mock.patch.object(backend_list, "NAMES", ("cudnn", "blockwise"))
    with targets.simulated(chip, "compiled").in_force(), selection.recording(), without_triton:
        for options in OPTIONS:
            with contextlib.suppress(selection.BackendError):  # declined, so nothing is sent
                new_calls = dict.fromkeys(_calls_in(_trace(sizes, options)), options)
                calls = new_calls | calls  # a call keeps the first options that made it
    jax.clear_caches()
    return calls


def _trace(sizes: Sizes, options: Options) -> Any:
    """Returns the jaxpr of the forward and backward passes."""
    lengths = dict(zip("btsnkh", sizes[:6], strict=True)) | {"1": 1}

    def array(axes: str, dtype: str = sizes.dtype) -> Any:
        return jax.ShapeDtypeStruct([lengths[axis] for axis in axes], dtype)

    def loss(operands: list[Any], mask: Mask) -> jax.Array:
        query, key, value, bias = operands
        settings = {"max_segments": options.max_segments, "logit_cap": options.logit_cap}
        out = dot_product_attention(query, key, value, bias, mask, backend="cudnn", **settings)  # type: ignore[arg-type]
        return jnp.sum(out)

    arrays = {}
    for name in options.arrays:
        dtype = "int32" if name in (*_SEGMENTS, "q_offset") else "bool"
        arrays[name] = array(masks.axes(Mask())[name], dtype)
    dense = array(options.dense, "bool") if options.dense else None
    bias = array(options.bias, "float32") if options.bias else None
    mask = Mask(causal=options.causal, window=options.window, dense=dense, **arrays)
    operands = [array("btnh"), array("bskh"), array("bskh"), bias]
    return jax.make_jaxpr(jax.value_and_grad(loss))(operands, mask).jaxpr


def _calls_in(jaxpr: Any) -> Iterator[Form | GraphCall]:
    """Yields the calls of cuDNN in a jaxpr.

    It looks into every branch, since cuDNN has to accept even those that never run.
    """
    for equation in jaxpr.eqns:
        # The public call binds the same primitives with the suffix "_wrapper".
        name = equation.primitive.name
        if name.startswith(("dot_product_attention_fwd", "dot_product_attention_bwd")):
            yield _form(equation, backward="_bwd" in name)
        if name == "ffi_call" and equation.params["target_name"] == handler.TARGET:
            description = dict(equation.params["attributes"])["graph"]
            yield GraphCall(description, equation.outvars[-1].aval.size)
        for inner in jax.extend.core.jaxprs_in_params(equation.params):
            yield from _calls_in(inner)


def _form(equation: Any, backward: bool) -> Form:
    """Reads the form of one of JAX's calls from its equation."""
    query, key, _, bias = (operand.aval for operand in equation.invars[:4])
    batch, q_len, heads, head_dim = query.shape
    _, kv_len, kv_heads, _ = key.shape
    has_bias, bias_gradient = equation.params["variadic_args"]
    mask_type = equation.params["mask_type"].name
    return Form(
        backward,
        Sizes(batch, q_len, kv_len, heads, kv_heads, head_dim, query.dtype.name),
        causal="CAUSAL" in mask_type,
        padded="PADDING" in mask_type,
        window=equation.params["sliding_window_length"],
        bias=bias.shape if has_bias else None,
        bias_gradient=backward and bias_gradient,
    )
