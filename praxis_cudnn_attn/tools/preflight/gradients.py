"""A task's variables, new or from a checkpoint, and its gradients as Paxml's step computes them."""

import contextlib
import functools
from typing import Any

import jax
import jax.numpy as jnp
import orbax.checkpoint as ocp
from etils import epath
from paxml import checkpoint_paths, checkpoints, trainer_lib
from praxis import base_layer, pax_fiddle, py_utils

from praxis_cudnn_attn.comparison.agreement import LOSS
from praxis_cudnn_attn.comparison.survey import Survey
from praxis_cudnn_attn.comparison.variants import as_reference, by_name
from praxis_cudnn_attn.compat.private import Private

# Paxml has no public way to the gradients, and this casts the weights as training does.
_LOSS_FUNCTION = Private("paxml.trainer_lib", "_get_default_loss_fn")


class Model:
    """Build and call it inside the mesh, if it is to be sharded."""

    def __init__(
        self, task_config: Any, batch: Any, *, precision: str | None, is_reference: bool
    ) -> None:
        """`precision` is JAX's, for products of float32 matrices."""
        self._task = pax_fiddle.instantiate(task_config)
        self._specs = jax.eval_shape(lambda batch: batch, batch)
        self._weights = self._task.model.abstract_init_with_metadata(self._specs)
        self._precision = precision
        self.survey = Survey()
        self._rules = as_reference if is_reference else contextlib.nullcontext
        self.loss_and_gradients = jax.jit(self._loss_and_gradients)

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: tuple(one.full_shape) for name, one in by_name(self._weights).items()}

    @functools.cached_property
    def metadata(self) -> Any:
        return trainer_lib.create_train_state_metadata(self._task, self._specs)

    def trace(self) -> None:
        """Makes the layers choose their backends. The first call reuses the trace."""
        shapes = jax.tree.map(
            lambda one: jax.ShapeDtypeStruct(one.full_shape, one.dtype), self._weights
        )
        self.loss_and_gradients.trace(shapes, self._specs)

    def new_variables(self) -> Any:
        def initialize(key: jax.Array) -> Any:
            state, _ = trainer_lib.initialize_model_state(
                self._task,
                key,
                self._specs,
                discard_opt_states=True,
                do_init_checkpoint_rules=False,
                var_weight_hparams=self._weights,
            )
            return self._placed(state.mdl_vars)

        return jax.jit(initialize)(jax.random.PRNGKey(self._task.train.random_seed))

    def unpadded(self, variables: Any) -> Any:
        """Undoes the padding with which Paxml makes a mesh divide its variables."""

        def cut(array: jax.Array, spec: Any) -> jax.Array:
            return array[tuple(map(slice, spec.shape))]

        shapes = self.metadata.unpadded_global_shapes.mdl_vars
        return jax.jit(lambda given: self._placed(jax.tree.map(cut, given, shapes)))(variables)

    def _placed(self, variables: Any) -> Any:
        if not py_utils.global_mesh_defined():
            return variables
        specs = self.metadata.partition_specs.mdl_vars
        return jax.tree.map(py_utils.with_sharding_constraint, variables, specs)

    def _loss_and_gradients(self, variables: Any, batch: Any) -> dict[str, jax.Array]:
        task = self._task
        context = base_layer.JaxContext.HParams(
            do_eval=False, summary_verbosity=task.summary_verbosity
        )
        loss_of = _LOSS_FUNCTION.get()(
            jax_task=task,
            context_p=context,
            fprop_dtype=task.model.fprop_dtype,
            var_weight_hparams=self._weights,
        )
        if py_utils.global_mesh_defined():
            mapping, axes = task.train.inputs_split_mapping, task.model.mesh_axis_names
            shard = functools.partial(trainer_lib.reshard_input_based_on_rank_fn, mapping, axes)
            batch = jax.tree.map(shard, batch)

        def loss(params: Any) -> Any:
            merged = type(variables)({**variables, base_layer.PARAMS: params})
            return loss_of(merged, batch, jax.random.PRNGKey(0))[0]

        with jax.default_matmul_precision(self._precision), self._rules(), self.survey.watching():
            value, gradients = jax.value_and_grad(loss, allow_int=True)(
                variables[base_layer.PARAMS]
            )
        named = by_name(gradients).items()
        return {LOSS: value} | {n: g for n, g in named if jnp.issubdtype(g.dtype, jnp.floating)}


def find_checkpoint(path: str) -> Any:
    """The checkpoint at `path`, or the latest in a folder of them or in a job's folder."""
    given = epath.Path(path).resolve()  # Paxml doubles a relative one
    if not given.exists():
        raise ValueError(f"No checkpoint at {path}: it does not exist.")
    if given.name.startswith(checkpoint_paths.CHECKPOINT_PREFIX) and (
        checkpoint_paths.is_checkpoint_asset(given)
    ):
        return given
    for folder in (given / "checkpoints", given):
        if folder.is_dir() and (latest := checkpoint_paths.latest_checkpoint_if_exists(folder)):
            return latest
    raise ValueError(
        f"No checkpoint in {path}. Give a folder named checkpoint_<step>, a folder of those, "
        "or a job's --job_log_dir."
    )


def restore_checkpoint(checkpoint: Any, metadata: Any, mesh: jax.sharding.Mesh | None) -> Any:
    """The variables, padded as Paxml pads them. With no `mesh`, they are on the host."""
    state = checkpoint / checkpoint_paths.STATE_ITEM_NAME
    folder = state if state.exists() else checkpoint  # the oldest format has no such level
    ocdbt = folder.is_dir() and ocp.type_handlers.is_ocdbt_checkpoint(folder)
    folder_each = folder.is_dir() and any(
        entry.name.startswith("mdl_vars.") for entry in folder.iterdir()
    )
    shapes, unpadded = metadata.padded_global_shapes, metadata.unpadded_global_shapes
    specs = metadata.partition_specs if mesh else None
    if folder_each:  # the only format in which the optimizer's state can be left unread
        shapes, unpadded = shapes.to_eval_state(), unpadded.to_eval_state()
        specs = specs and specs.to_eval_state()
    kinds = checkpoints.CheckpointType
    try:
        restored = checkpoints.restore_checkpoint(
            shapes,
            checkpoint.parent,
            global_mesh=mesh,
            checkpoint_type=kinds.GDA if folder_each or ocdbt else kinds.FLAX,
            state_specs=specs,
            step=checkpoint_paths.get_step_from_checkpoint_asset(checkpoint),
            state_unpadded_shape_dtype_struct=unpadded,
            tensorstore_use_ocdbt=ocdbt,
        )
    except (OSError, KeyError, ValueError) as error:
        cause = str(error).partition(". ")[0].splitlines()[0][:160]
        raise ValueError(
            f"{checkpoint} does not hold this model's variables ({cause}). "
            "Name the experiment, and the overrides, that wrote it."
        ) from error
    return restored.mdl_vars
