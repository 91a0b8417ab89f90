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
    """What tracing a fused experiment showed. `same_variables` compares it with the stock one."""

    layers: tuple[census.Layers, ...]
    warnings: tuple[str, ...]
    same_variables: bool
    problems: tuple[Problem, ...]

    def backends_on(self, chip: str, dtype: str | None = None) -> str:
        """Lists the backends that the same calls get on this chip, and in this dtype if given."""
        target = targets.simulated(chip, "compiled")
        backends = set()
        for problem in self.problems:
            moved = dataclasses.replace(
                problem, target=target, dtype=jnp.dtype(dtype or problem.dtype)
            )
            with target.in_force():
                backends.add(selection.choose(moved, selection.Caller()).expected_backend)
        return ", ".join(sorted(backends))


def classes() -> dict[str, type]:
    """Returns each of Paxml's experiments that builds and has attention, by `module.Class`."""
    modules = {name: importlib.import_module(f"paxml.tasks.lm.params.{name}") for name in _MODULES}
    experiments = {}
    for module_name, module in modules.items():
        for name, cls in inspect.getmembers(module, inspect.isclass):
            if cls.__module__ != module.__name__ or name in _NO_ATTENTION + _UNFINISHED:
                continue
            if hasattr(cls, "task") and not inspect.isabstract(cls):
                experiments[f"{module_name}.{name}"] = cls
    return experiments


def read(experiment: type, **settings: Any) -> job.Job:
    """Reads an experiment, with rows of `TOKENS` tokens, and with any other `settings`."""
    lengths = dict.fromkeys(("MAX_SEQ_LEN", "TRAINABLE_PE_MAX_SEQ_LEN"), TOKENS)
    subclass = type(experiment.__name__, (experiment,), lengths | settings)
    return job.read(subclass())


def survey(pax_job: job.Job) -> Survey:
    """Traces the stock and the fused model for the experiment's own mesh of H100s."""
    specs = batches.specs(pax_job, seq_len=TOKENS)

    def variables(task: Any) -> Any:
        weights = pax_fiddle.instantiate(task).model.abstract_init_with_metadata(specs)
        return jax.tree.map(repr, weights)

    with (
        compile_target("h100", pax_job.device_count) as devices,
        pax_job.arrange(devices) if pax_job.mesh else contextlib.nullcontext(),
    ):
        with census.recording() as seen:
            fused = variables(fuse_attention(pax_job.task))
        problems = tuple(choice.problem for choice in seen.choices.values())
        return Survey(
            layers=seen.layers(),
            warnings=tuple(seen.warnings),
            same_variables=fused == variables(pax_job.task),
            problems=problems,
        )
