"""Paxml's own step of training or evaluation, lowered for devices that need not be here."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from paxml import partitioning, trainer_lib
from praxis import pax_fiddle

from praxis_cudnn_attn.tools import hlo
from praxis_cudnn_attn.tools.hlo import GIB
from praxis_cudnn_attn.tools.preflight import batches
from praxis_cudnn_attn.tools.preflight.job import Job

_KEY = jax.ShapeDtypeStruct((2,), jnp.uint32)


@dataclasses.dataclass(frozen=True)
class Memory:
    """What XLA plans for one device. The figures are None if the step does not compile."""

    state_gib: float | None  # weights, optimizer state, the batch and the outputs
    temporary_gib: float | None  # with the workspace
    total_gib: float | None
    fits: bool
    error: str = ""
    workspace_gib: float | None = None  # cuDNN's, which is counted from its calls' sizes


def lower(job: Job, task_config: Any, specs: Any, devices: Sequence[Any]) -> Any:
    """Lowers the training step, or for a job that does not train, the step of evaluation."""
    task = pax_fiddle.instantiate(task_config)
    is_eval = not job.trains
    if job.mesh:
        return _lower_under_pjit(task, specs, job.arrange(devices), is_eval)
    return _lower_for_one_device(task, specs, devices[0], is_eval)


def _step_function(is_eval: bool) -> Any:
    if is_eval:
        return trainer_lib.eval_step_single_learner
    return trainer_lib.train_step_single_learner


def compile_step(lowered: Any, capacity_gib: float) -> tuple[Memory, str]:
    """Compiles a step, and returns its memory and its text. The text is empty if XLA refuses it."""
    try:
        program = lowered.compile()
    except jax.errors.JaxRuntimeError as error:
        # XLA refuses some programs that it can see will not fit.
        return Memory(None, None, None, fits=False, error=str(error).splitlines()[0]), ""
    sizes = hlo.memory(program)
    memory = Memory(
        state_gib=_in_gib(sizes.total - sizes.temporary),
        temporary_gib=_in_gib(sizes.temporary),
        total_gib=_in_gib(sizes.total),
        fits=sizes.total <= capacity_gib * GIB,
        workspace_gib=_in_gib(sizes.workspace),
    )
    return memory, program.as_text()


def _in_gib(size: int) -> float:
    return round(size / GIB, 4)


def _lower_under_pjit(task: Any, specs: Any, mesh: jax.sharding.Mesh, is_eval: bool) -> Any:
    # Paxml pads the batch until the devices divide it, and cuts it again inside the step.
    rows, _ = batches.extent(specs)
    padded_rows = rows + (-rows % mesh.size)
    padded = jax.tree.map(
        lambda spec: jax.ShapeDtypeStruct((padded_rows, *spec.shape[1:]), spec.dtype), specs
    )
    partitioner = partitioning.PjitPartitioner(
        init_is_eval=is_eval, reshard_inputs=False, task=task, device_mesh=mesh.devices
    )
    with mesh:
        partitioner.setup(task, _KEY, specs)
        state = partitioner.get_train_state_metadata(is_eval).padded_global_shapes
    step, _ = partitioner.partition(_step_function(is_eval), padded, is_eval=is_eval)
    unpadded = trainer_lib.BaseStepFnStaticArgs(unpadded_global_batch_size=rows)
    return step.lower(state, _KEY, padded, unpadded)


def _lower_for_one_device(task: Any, specs: Any, device: Any, is_eval: bool) -> Any:
    """Lowers one device's step of a job that runs under pmap, without the sum over devices."""
    metadata = trainer_lib.create_train_state_metadata(
        task, specs, discard_opt_states=is_eval, do_eval=is_eval
    )

    def step(state: Any, key: Any, batch: Any) -> Any:
        return _step_function(is_eval)(
            task, state, key, batch, task.model.fprop_dtype, metadata.var_weight_hparams
        )

    on_device = NamedSharding(Mesh([device], ("only",)), PartitionSpec())
    jitted = jax.jit(step, in_shardings=on_device, donate_argnums=() if is_eval else 0)
    return jitted.lower(metadata.padded_global_shapes, _KEY, specs)
