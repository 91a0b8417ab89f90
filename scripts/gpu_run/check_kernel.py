"""A worker that runs the package's self-check on one of `CASES`, at that case's own size."""

import dataclasses
import os
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from praxis_cudnn_attn import DistanceBias, Mask, dot_product_attention
from praxis_cudnn_attn.attention import selection
from praxis_cudnn_attn.attention.checks import hard_case, self_check, trial
from praxis_cudnn_attn.attention.route import Route
from praxis_cudnn_attn.tools import reached
from scripts.gpu_run import card, messages
from scripts.gpu_run.cases import CASES, Case

_REACH = 300  # of a table by distance


@dataclasses.dataclass
class Finding:
    """The result of checking one case."""

    fault: str  # empty if there is none
    ran: dict[str, str]  # the kernel, by the name of each batch

    def __str__(self) -> str:
        kernels = ", ".join(dict.fromkeys(self.ran.values()))
        return f"{self.fault or 'right'}; ran {kernels}"


def check(case: Case, wait_for_card: Callable[[], None] = lambda: None) -> Finding:
    """Runs the self-check on a case. `wait_for_card` is called just before the kernels run."""
    route = _route(case)
    ran = {
        name: " and ".join(reached.count(route, mask).launches)
        for name, mask in trial.masks_for(route.problem)
    }
    wait_for_card()
    return Finding(hard_case.run(route), ran)


def _route(case: Case) -> Route:
    """Traces the case's call, and returns the route that it gets."""
    with selection.recording() as choices:
        jax.eval_shape(lambda: dot_product_attention(**_arguments(case)))
    (choice,) = choices.values()
    return choice.route


def _arguments(case: Case) -> dict[str, Any]:
    """Returns the call's arguments, of which only the shapes matter. The check makes the data."""
    keys = jnp.zeros((case.batch, case.length, case.kv_heads, case.head_dim), case.dtype)
    arguments: dict[str, Any] = {
        "query": jnp.zeros((case.batch, case.q_len, case.heads, case.head_dim), case.dtype),
        "key": keys,
        "value": keys,
        "bias": _bias(case),
        "mask": _mask(case),
        "logit_cap": case.logit_cap,
        "dropout_rate": case.dropout_rate,
        "dropout_key": jax.random.key(0),
        "backend": case.backend,
    }
    if case.page_size:
        pages = keys.reshape(-1, case.page_size, *keys.shape[2:])
        table = jnp.arange(len(pages)).reshape(case.batch, -1)
        arguments |= {"key": pages, "value": pages, "page_table": table}
    return arguments


def _bias(case: Case) -> jax.Array | DistanceBias | None:
    if case.bias is None:
        return None
    if case.bias == "table":
        return DistanceBias(table=jnp.zeros((case.heads, 2 * _REACH + 1), case.dtype))
    queries = case.q_len if case.bias == "square" else 1
    return jnp.zeros((1, case.heads, queries, case.length), case.dtype)


def _mask(case: Case) -> Mask:
    ids = jnp.zeros((case.batch, case.length), jnp.int32)
    window = None if case.window is None else (case.window, None)
    reach = case.length // 3
    return {
        "causal": Mask(causal=True, window=window),
        "ids": Mask(causal=True, window=window, segment_ids=ids),
        "padded": Mask(
            causal=True, window=window, segment_ids=ids, q_padding=ids > 0, kv_padding=ids > 0
        ),
        "dense": Mask(dense=jnp.ones((case.batch, 1, case.q_len, case.length), bool)),
        "function": Mask(causal=True, mask_mod=lambda b, h, q, kv: (q - kv < reach) | (kv < 4)),
        "cache": Mask(causal=True, q_offset=ids[:, 0]),
    }[case.mask]


def main() -> None:
    """Checks the case that the command line names, and sends its row to the supervisor."""
    with card.from_command_line() as options:
        (name,) = options.names
        case = CASES[name].shrunk() if options.emulate else CASES[name]
        os.environ[self_check.SETTING] = "1" if case.self_check else "0"
        finding = check(case, messages.wait_for_card)
    facts = dataclasses.asdict(finding) | {"case": dataclasses.asdict(case)}
    messages.send_row(name, f"{name}: {finding}", failed=bool(finding.fault), facts=facts)


if __name__ == "__main__":
    main()
