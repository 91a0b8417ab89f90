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


def _measure_small(bench: Bench, workload: Workload, peers: Sequence[str]) -> Iterator[Row]:
    """Measures a copy of the workload that is small enough for the emulator."""
    small = dataclasses.replace(
        workload,
        tokens=256,
        batch=2 if workload.pattern == "mixed" else 1,
        heads=2,
        kv_heads=1 if workload.kv_heads else None,
        layers=1,
        vocab=64,
    )
    jax_peers = [peer for peer in peers if peer != flex.NAME]
    if jax_peers:
        yield from bench.measure(small, jax_peers)
    if flex.NAME in peers:  # it has no backward pass on a CPU
        yield from bench.measure(dataclasses.replace(small, scope="forward"), [flex.NAME])


def main() -> None:
    """Measures the workload and the peers that the command line names, and sends a row for each."""
    add_the_goals_workloads()
    with card.from_command_line() as options:
        workload_name, *peers = options.names
        workload = WORKLOADS[workload_name]
        bench = Bench(jax.devices(), runs=True, say=print, wait_for_device=messages.wait_for_card)
        if options.emulate:
            rows = _measure_small(bench, workload, peers)
            unit = "emulated ms (no speed)"
        else:
            rows = bench.measure(workload, peers)
            unit = "ms"

        for row in rows:
            text = report.summary_line(row, unit)
            facts = dataclasses.asdict(row)
            messages.send_row(row.peer, text, failed=row.problem is not None, facts=facts)
            # After an illegal address this raises, and the other peers get processes of their own.
            (jax.numpy.zeros(1) + 1).block_until_ready()


if __name__ == "__main__":
    main()
