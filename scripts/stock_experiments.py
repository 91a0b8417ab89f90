"""Converts and traces the experiments that ship in Paxml. No data is opened."""

import contextlib
import dataclasses
import importlib
import inspect
from typing import Any

import jax
import jax.numpy as jnp
from praxis import pax_fiddle

from praxis_cudnn_attn.attention import selection
from praxis_cudnn_attn.attention.types import Problem
from praxis_cudnn_attn.pax import fuse_attention
from praxis_cudnn_attn.simulation import targets
from praxis_cudnn_attn.simulation.compile_only import compile_target
from praxis_cudnn_attn.tools.preflight import batches, census, job

TOKENS = 8192
_MODULES = ("lm_cloud", "c4", "nvidia")
_NO_ATTENTION = ("LargeMlp", "SmallMlp")
_UNFINISHED = ("LmCloudSpmdPipeline",)  # a base class, with no number of stages


@dataclasses.dataclass(frozen=True)
class Survey:
    layers: tuple[census.Layers, ...]
    warnings: tuple[str, ...]
    same_variables: bool
    problems: tuple[Problem, ...]

    def backends_on(self, chip: str, dtype: str | None = None) -> str:
        """What the same calls get on another chip, or under this `attention_dtype`."""
        target, found = targets.simulated(chip, "compiled"), set()
        for problem in self.problems:
            moved = dataclasses.replace(
                problem, target=target, dtype=jnp.dtype(dtype or problem.dtype)
            )
            with target.in_force():
                found.add(selection.choose(moved, selection.Caller()).expected_backend)
        return ", ".join(sorted(found))


def classes() -> dict[str, type]:
    """By `module.Class`."""
    modules = {name: importlib.import_module(f"paxml.tasks.lm.params.{name}") for name in _MODULES}
    return {
        f"{module_name}.{name}": found
        for module_name, module in modules.items()
        for name, found in inspect.getmembers(module, inspect.isclass)
        if found.__module__ == module.__name__
        and hasattr(found, "task")
        and not inspect.isabstract(found)
        and name not in _NO_ATTENTION + _UNFINISHED
    }


def read(experiment: type, **settings: Any) -> job.Job:
    """The experiment with long rows, and any other `settings`."""
    lengths = dict.fromkeys(("MAX_SEQ_LEN", "TRAINABLE_PE_MAX_SEQ_LEN"), TOKENS)
    return job.read(type(experiment.__name__, (experiment,), lengths | settings)())


def survey(config: job.Job) -> Survey:
    """Traces the stock and the fused model for the experiment's own mesh of H100s."""
    specs = batches.specs(config, seq_len=TOKENS)

    def variables(task: Any) -> Any:
        weights = pax_fiddle.instantiate(task).model.abstract_init_with_metadata(specs)
        return jax.tree.map(repr, weights)

    with (
        compile_target("h100", config.device_count) as devices,
        config.arrange(devices) if config.mesh else contextlib.nullcontext(),
    ):
        with census.recording() as seen:
            fused = variables(fuse_attention(config.task))
        problems = tuple(choice.problem for choice in seen.choices.values())
        return Survey(
            seen.layers(), tuple(seen.warnings), fused == variables(config.task), problems
        )
