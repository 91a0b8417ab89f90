"""A worker that checks and times some peers on one of the benchmark's workloads."""

import dataclasses
from collections.abc import Iterator, Sequence

import jax

from praxis_cudnn_attn.tools.bench import flex, report
from praxis_cudnn_attn.tools.bench.measure import Bench, Row
from praxis_cudnn_attn.tools.bench.workloads import WORKLOADS, Workload
from scripts.gpu_run import card, messages


def add_the_goals_workloads() -> None:
    """Lets the benchmark run those that only a goal needs: rows of chat or code, with Pax's cap."""
    for rows in ("chat-8k", "code-8k", "code-32k"):
        name = f"kernel-capped{rows}"
        WORKLOADS[name] = dataclasses.replace(WORKLOADS[f"kernel-{rows}"], name=name, logit_cap=50)


def _rehearsed(bench: Bench, workload: Workload, peers: Sequence[str]) -> Iterator[Row]:
    batch = 2 if workload.pattern == "mixed" else 1
    small = dataclasses.replace(workload, tokens=256, batch=batch, heads=2, layers=1, vocab=64)
    small = dataclasses.replace(small, kv_heads=workload.kv_heads and 1)
    if in_jax := [peer for peer in peers if peer != flex.NAME]:
        yield from bench.measure(small, in_jax)
    if flex.NAME in peers:  # it has no backward pass on a CPU
        yield from bench.measure(dataclasses.replace(small, scope="forward"), [flex.NAME])


def main() -> None:
    add_the_goals_workloads()
    with card.from_command_line() as options:
        workload, peers = WORKLOADS[options.names[0]], options.names[1:]
        bench = Bench(jax.devices(), runs=True, say=print, wait_for_device=messages.wait_for_card)
        emulated = bool(options.emulate)
        for row in (
            _rehearsed(bench, workload, peers) if emulated else bench.measure(workload, peers)
        ):
            text = report.summary_line(row, "emulated ms (no speed)" if emulated else "ms")
            facts = dataclasses.asdict(row)
            messages.send_row(row.peer, text, failed=row.problem is not None, facts=facts)
            # After an illegal address this raises, and the other peers get processes of their own.
            (jax.numpy.zeros(1) + 1).block_until_ready()


if __name__ == "__main__":
    main()
