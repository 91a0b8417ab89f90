"""Subclasses of Pax's training and evaluation programs that print the demo's progress."""

import re
from typing import Any

import jax
import numpy as np
from paxml import programs

from praxis_cudnn_attn.layers.base import DOCUMENTS_SUMMARY, SHARE_SUMMARY

_ATTENTION_SUMMARY = re.compile(f"({SHARE_SUMMARY}[a-z]+|{DOCUMENTS_SUMMARY})")


def _say(line: str) -> None:
    """Prints a line, on the job's first process only."""
    if jax.process_index() == 0:
        print(line, flush=True)


class TrainProgram(programs.SingleTaskTrainProgram):
    """Trains to the next multiple of `steps_per_run`, and prints the loss and the backends used."""

    def __init__(self, steps_per_run: int, print_every: int) -> None:
        super().__init__()
        self._steps_per_run = steps_per_run
        self._print_every = print_every
        # The attention summaries of all layers since the last line was printed, by name.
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
            _say(f"step {step + 1:4d}  loss {loss:.4f}{_describe_attention(self._unprinted)}")
            self._unprinted.clear()
        return output

    def train_step(self, *args: Any, **kwargs: Any) -> Any:
        result = super().train_step(*args, **kwargs)
        outputs = result[-1]
        for key, value in outputs.summary_tensors.items():
            match = _ATTENTION_SUMMARY.search(key)
            if match:
                self._unprinted.setdefault(match[1], []).append(value)
        return result


def _describe_attention(summaries: dict[str, list[Any]]) -> str:
    """Returns text with each backend's share and the documents a row, or "" with no summaries.

    Both are means over all layers, and over the steps since the last line.
    """
    means = {
        name: [np.mean(array.addressable_data(0)) for array in arrays]
        for name, arrays in summaries.items()
    }
    documents = means.pop(DOCUMENTS_SUMMARY, None)
    total = sum(sum(shares) for shares in means.values())

    parts = []
    for name, shares in sorted(means.items()):
        if any(shares):
            backend = name.removeprefix(SHARE_SUMMARY)
            parts.append(f"{sum(shares) / total:.0%} on {backend}")
    if documents:
        parts.append(f"{np.mean(documents):.1f} documents a row")
    return f"  attention: {', '.join(parts)}" if parts else ""


class EvalProgram(programs.SingleTaskEvalProgram):
    """Evaluates as Pax does, and prints the loss."""

    def run(self, state: Any, step: int) -> Any:
        output = super().run(state, step)
        if output.eval_metrics:
            _say(f"step {step:4d}  held-out eval loss {output.eval_metrics['total_loss']:.4f}")
        return output
