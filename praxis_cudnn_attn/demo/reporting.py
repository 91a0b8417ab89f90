"""Pax's training and evaluation programs, printing the few lines that a person wants."""

import re
from typing import Any

import jax
import numpy as np
from paxml import programs

from praxis_cudnn_attn.layers.base import DOCUMENTS_SUMMARY, SHARE_SUMMARY

_ATTENTION_SUMMARY = re.compile(f"({SHARE_SUMMARY}[a-z]+|{DOCUMENTS_SUMMARY})")


def _say(line: str) -> None:
    if jax.process_index() == 0:
        print(line, flush=True)


class TrainProgram(programs.SingleTaskTrainProgram):
    def __init__(self, steps_per_run: int, print_every: int) -> None:
        super().__init__()
        self._steps_per_run, self._print_every = steps_per_run, print_every
        self._unprinted: dict[str, list[Any]] = {}

    def setup(
        self,
        task: Any,
        train_input: Any,
        partitioner: Any,
        job_log_dir: Any,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        super().setup(task, train_input, partitioner, job_log_dir, *args, **kwargs)
        first = self._initial_step
        self._last_step = (first // self._steps_per_run + 1) * self._steps_per_run
        train_input.seek(first)
        start = f"Resuming from step {first}" if first else "Starting from new weights"
        _say(f"{start}. Training to step {self._last_step}, with checkpoints in {job_log_dir}.")

    def should_run(self, state: Any, step: int) -> bool:
        return step < self._last_step

    def run(self, state: Any, step: int) -> Any:
        output = super().run(state, step)
        if step == self._initial_step or (step + 1) % self._print_every == 0:
            loss = np.mean(output.loss.addressable_data(0))
            _say(f"step {step + 1:4d}  loss {loss:.4f}{_what_ran(self._unprinted)}")
            self._unprinted.clear()
        return output

    def train_step(self, *args: Any, **kwargs: Any) -> Any:
        *_, outputs = result = super().train_step(*args, **kwargs)
        for key, value in outputs.summary_tensors.items():
            if found := _ATTENTION_SUMMARY.search(key):
                self._unprinted.setdefault(found[1], []).append(value)
        return result


def _what_ran(summaries: dict[str, list[Any]]) -> str:
    """The means over all layers, and over the steps since the last line."""
    values = {
        name: [np.mean(array.addressable_data(0)) for array in arrays]
        for name, arrays in summaries.items()
    }
    documents = values.pop(DOCUMENTS_SUMMARY, None)
    total = sum(map(sum, values.values()))
    parts = [
        f"{sum(shares) / total:.0%} on {name.removeprefix(SHARE_SUMMARY)}"
        for name, shares in sorted(values.items())
        if any(shares)
    ]
    parts += [f"{np.mean(documents):.1f} documents a row"] if documents else []
    return f"  attention: {', '.join(parts)}" if parts else ""


class EvalProgram(programs.SingleTaskEvalProgram):
    def run(self, state: Any, step: int) -> Any:
        output = super().run(state, step)
        if output.eval_metrics:
            _say(f"step {step:4d}  held-out eval loss {output.eval_metrics['total_loss']:.4f}")
        return output
