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
    """The training step, or for a job that does not train, the step of evaluation."""
    task, is_eval = pax_fiddle.instantiate(task_config), not job.trains
    if job.mesh:
        return _under_pjit(task, specs, job.arrange(devices), is_eval)
    return _on_one_device(task, specs, devices[0], is_eval)


def _step_function(is_eval: bool) -> Any:
    if is_eval:
        return trainer_lib.eval_step_single_learner
    return trainer_lib.train_step_single_learner


def compiled(lowered: Any, capacity_gib: float) -> tuple[Memory, str]:
    """Its memory, and its text, which is empty if it does not compile."""
    try:
        program = lowered.compile()
    except jax.errors.JaxRuntimeError as error:
        # XLA refuses some programs that it can see will not fit.
        return Memory(None, None, None, fits=False, error=str(error).splitlines()[0]), ""
    sizes = hlo.memory(program)
    state, temporary, total, workspace = (
        round(size / GIB, 4) for size in (sizes.total - sizes.temporary, *sizes)
    )
    fits = sizes.total <= capacity_gib * GIB
    return Memory(state, temporary, total, fits, workspace_gib=workspace), program.as_text()


def _under_pjit(task: Any, specs: Any, mesh: jax.sharding.Mesh, is_eval: bool) -> Any:
    # Paxml pads the batch until the devices divide it, and cuts it again inside the step.
    rows = batches.extent(specs)[0]
    padded = jax.tree.map(
        lambda spec: jax.ShapeDtypeStruct((rows + -rows % mesh.size, *spec.shape[1:]), spec.dtype),
        specs,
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


def _on_one_device(task: Any, specs: Any, device: Any, is_eval: bool) -> Any:
    metadata = trainer_lib.create_train_state_metadata(
        task, specs, discard_opt_states=is_eval, do_eval=is_eval
    )

    def step(state: Any, key: Any, batch: Any) -> Any:
        return _step_function(is_eval)(
            task, state, key, batch, task.model.fprop_dtype, metadata.var_weight_hparams
        )

    placed = NamedSharding(Mesh([device], ("only",)), PartitionSpec())
    jitted = jax.jit(step, in_shardings=placed, donate_argnums=() if is_eval else 0)
    return jitted.lower(metadata.padded_global_shapes, _KEY, specs)
