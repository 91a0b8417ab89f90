"""A worker that checks one of `CASES`, outputs and gradients, against plain float32 attention."""

import dataclasses
import os
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from praxis_cudnn_attn import DistanceBias, Mask, dot_product_attention
from praxis_cudnn_attn.attention import selection
from praxis_cudnn_attn.attention.backends.cudnn import packed as cudnn_slots
from praxis_cudnn_attn.attention.checking import reference
from praxis_cudnn_attn.tools import reached
from scripts.gpu_run import card, messages
from scripts.gpu_run.cases import CASES, Case

type Arrays = dict[str, Any]  # query, key, value and perhaps bias

# For the worst row. On a CPU, rounding gives less than half of these.
_LIMITS = {"bfloat16": 0.015, "float16": 0.005, "float32": 0.005}
_REACH = 300  # of a table by distance
# The softmax's gradient subtracts nearly equal numbers, which magnifies the output's rounding.
_MAGNIFIED = {"d_query": 8, "d_key": 4, "d_bias": 4}
# Where documents end, as shares of a row. Rows take turns.
_ENDS = ((0.07, 0.08, 0.83), (0.55, 0.9))


@dataclasses.dataclass
class Finding:
    errors: dict[str, float]  # of the output and each gradient
    launches: dict[str, int]
    repeats_exactly: bool
    faults: list[str]

    def __str__(self) -> str:
        worst = f"error {max(self.errors.values()):.1e}"
        repeats = "repeats exactly" if self.repeats_exactly else "does not repeat exactly"
        return "; ".join([*self.faults, worst, repeats, f"ran {', '.join(self.launches)}"])


def check(case: Case, wait_for_card: Callable[[], None] = lambda: None) -> Finding:
    arrays, d_out = _arrays(case)
    mask, allowed = _mask(case)
    with selection.recording() as choices, jax.default_matmul_precision("tensorfloat32"):
        kernel = _both_passes(case, _fused).lower(arrays, d_out, mask).compile()
    (choice,) = choices.values()
    launches = reached.count(choice.route, dataclasses.replace(mask, mask_mod=None)).launches
    wide = jax.tree.map(lambda array: array.astype(np.float32), (arrays, d_out))
    weights = np.ones((case.batch, case.heads, case.q_len, case.length), np.float32)
    plain = _both_passes(case, _plain).lower(*wide, allowed, weights)
    expected = plain.compile(reference.UNTUNED)

    wait_for_card()
    got, again = (jax.device_get(kernel(arrays, d_out, mask)) for _ in range(2))
    repeats = all(got[name].tobytes() == again[name].tobytes() for name in got)
    faults = [] if repeats or case.backend != "triton" else ["Triton must repeat its results"]
    if case.dropout_rate:
        kept = _kept(case, arrays, lambda probe: kernel(probe, d_out, mask)["out"])
        faults += _dropout_faults(case, kept, allowed)
        weights = kept.astype(np.float32) / (1 - case.dropout_rate)

    wanted = expected(*wide, allowed, weights)
    errors = {name: _worst_row(got[name], wanted[name]) for name in wanted}
    for name, error in errors.items():
        if error > _LIMITS[case.dtype] * _MAGNIFIED.get(name, 1):
            faults.append(f"wrong {name}")
    return Finding(errors, launches, repeats, faults)


def _fused(case: Case, arrays: Arrays, mask: Mask) -> jax.Array:
    if case.bias == "table":
        arrays = arrays | {"bias": DistanceBias(table=arrays["bias"])}
    if size := case.page_size:  # they lie in reverse order
        pages = {
            x: arrays[x].reshape(-1, size, *arrays[x].shape[2:])[::-1] for x in ("key", "value")
        }
        table = np.arange(len(pages["key"]))[::-1].reshape(case.batch, -1)
        arrays = arrays | pages | {"page_table": table}
    out: jax.Array = dot_product_attention(
        **arrays,
        mask=mask,
        logit_cap=case.logit_cap,
        dropout_rate=case.dropout_rate,
        dropout_key=jax.random.key(0),
        backend=case.backend,
        max_segments=len(_ENDS[0]) + 1 if case.fills_slots else None,
    )
    return out


def _plain(case: Case, arrays: Arrays, allowed: Any, weights: Any) -> jax.Array:
    if case.bias == "table":
        distance = np.arange(case.length) - np.arange(case.q_len)[:, None]
        arrays = arrays | {"bias": arrays["bias"][:, np.clip(distance, -_REACH, _REACH) + _REACH]}
    if "bias" in arrays:
        arrays = arrays | {"bias": jnp.broadcast_to(arrays["bias"], (1, *weights.shape[1:]))}
    return reference.attend(
        **arrays,
        mask=Mask(dense=allowed),
        scale=case.head_dim**-0.5,
        logit_cap=case.logit_cap,
        dropout=weights,
    )


def _both_passes(case: Case, attend: Callable[..., jax.Array]) -> Any:
    def run(arrays: Arrays, d_out: jax.Array, *rest: Any) -> Arrays:
        if case.page_size:
            return {"out": attend(case, arrays, *rest)}
        out, pull_back = jax.vjp(lambda arrays: attend(case, arrays, *rest), arrays)
        return {"out": out} | {f"d_{name}": one for name, one in pull_back(d_out)[0].items()}

    return jax.jit(run)


def _arrays(case: Case) -> tuple[Arrays, Any]:
    random = np.random.default_rng(0)

    def normal(*shape: int) -> Any:
        return random.standard_normal(shape, np.float32).astype(jnp.dtype(case.dtype))

    queries = case.batch, case.q_len, case.heads, case.head_dim
    keys = case.batch, case.length, case.kv_heads, case.head_dim
    arrays = {"query": normal(*queries), "key": normal(*keys), "value": normal(*keys)}
    if case.bias == "table":
        arrays["bias"] = normal(case.heads, 2 * _REACH + 1)
    elif case.bias:
        arrays["bias"] = normal(
            1, case.heads, case.q_len if case.bias == "square" else 1, case.length
        )
    return arrays, normal(*queries)


def _mask(case: Case) -> tuple[Mask, NDArray[np.bool_]]:
    """The mask, and its meaning as `[B,1,T,S]`, worked out without the package."""
    place = np.arange(case.length)
    ends = (np.multiply(_ENDS[row % len(_ENDS)], case.length) for row in range(case.batch))
    ids = np.array([np.searchsorted(one, place) + 1 for one in ends], np.int32)
    same_document = ids[:, None, :, None] == ids[:, None, None, :]
    match case.mask:
        case "causal":
            return Mask(causal=True), np.tril(np.ones_like(same_document))
        case "ids":
            return Mask(causal=True, segment_ids=jnp.asarray(ids)), np.tril(same_document)
        case "dense":
            # The later queries' tiles have holes, and the earlier ones' are full or empty.
            holes = np.random.default_rng(1).random(same_document.shape) < 0.3
            holes &= (place[:, None] > case.length // 2) & (place[:, None] != place)
            return Mask(dense=jnp.asarray(same_document & ~holes)), same_document & ~holes
        case "function":
            reach = case.length // 3
            mask = Mask(causal=True, mask_mod=lambda b, h, q, kv: (q - kv < reach) | (kv < 4))
            return mask, np.tril((place[:, None] - place < reach) | (place < 4))[None, None]
        case "cache":
            offsets = (case.length * np.linspace(0.9, 0.3, case.batch)).astype(np.int32)
            last_keys = offsets[:, None, None, None] + np.arange(case.q_len)[:, None]
            return Mask(causal=True, q_offset=jnp.asarray(offsets)), place <= last_keys
    raise ValueError(f"Expected a mask that `Case` describes, got {case.mask!r}.")


def _kept(case: Case, arrays: Arrays, forward: Callable[[Arrays], Any]) -> NDArray[np.bool_]:
    """Which of the `[B,N,T,S]` probabilities the kernel keeps, read from its own output.

    With equal logits, and each value a unit vector, the output is a slice of the probabilities.
    """
    zeros = jax.tree.map(np.zeros_like, arrays)
    slices = []
    for first in range(0, case.length, case.head_dim):
        units = np.eye(case.length, case.head_dim, -first, dtype=zeros["value"].dtype)
        slices.append(np.asarray(forward(zeros | {"value": zeros["value"] + units[:, None]})) > 0)
    return np.concatenate(slices, axis=-1)[..., : case.length].swapaxes(1, 2)


def _dropout_faults(case: Case, kept: Any, allowed: Any) -> Iterator[str]:
    visible = kept[np.broadcast_to(allowed, kept.shape)]
    dropped, rate = 1 - visible.mean(), case.dropout_rate
    if abs(dropped - rate) > 5 * (rate * (1 - rate) / visible.size) ** 0.5:
        yield f"drops {dropped:.3f} of the probabilities, not {rate}"
    if np.array_equal(kept[:, 0], kept[:, 1]):
        yield "two heads drop the same probabilities"


def _worst_row(got: Any, wanted: Any) -> float:
    """Each row's distance, relative to its own size plus the usual one. NaN counts as infinite."""
    got, wanted = np.asarray(got, np.float64), np.asarray(wanted, np.float64)
    distance, size = (np.linalg.norm(one, axis=-1) for one in (got - wanted, wanted))
    worst = np.max(distance / (size + size.mean()))
    return float(np.inf if np.isnan(worst) else worst)


def main() -> None:
    with card.from_command_line() as options:
        (name,) = options.names
        case = CASES[name].shrunk() if options.emulate else CASES[name]
        os.environ["PRAXIS_CUDNN_ATTN_SELF_CHECK"] = str(int(case.self_check))
        if case.fills_slots:
            cudnn_slots.OLDEST_VERSION_THAT_PACKS = 91801
        finding = check(case, messages.wait_for_card)
    facts = dataclasses.asdict(finding) | {"case": dataclasses.asdict(case)}
    messages.send_row(name, f"{name}: {finding}", failed=bool(finding.faults), facts=facts)


if __name__ == "__main__":
    main()
