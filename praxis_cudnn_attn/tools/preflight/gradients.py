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
    """A Pax task, with a jitted function for its loss and gradients.

    Build and call it inside the mesh, if it is to be sharded.
    """

    def __init__(
        self, task_config: Any, batch: Any, *, precision: str | None, is_reference: bool
    ) -> None:
        """Builds the task.

        Args:
          task_config: The task's config.
          batch: A batch, of which only the shapes are used.
          precision: JAX's precision for products of float32 matrices.
          is_reference: Whether this is the float32 model, which is traced under `as_reference`.
        """
        self._task = pax_fiddle.instantiate(task_config)
        self._specs = jax.eval_shape(lambda batch: batch, batch)
        self._weights = self._task.model.abstract_init_with_metadata(self._specs)
        self._precision = precision
        self.survey = Survey()
        self._tracing_context = as_reference if is_reference else contextlib.nullcontext
        self.loss_and_gradients = jax.jit(self._loss_and_gradients)

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape of each variable, by name."""
        return {name: tuple(weight.full_shape) for name, weight in by_name(self._weights).items()}

    @functools.cached_property
    def metadata(self) -> Any:
        """Paxml's description of the training state, with its shapes and shardings."""
        return trainer_lib.create_train_state_metadata(self._task, self._specs)

    def trace(self) -> None:
        """Makes the layers choose their backends. The first call reuses the trace."""
        shapes = jax.tree.map(
            lambda weight: jax.ShapeDtypeStruct(weight.full_shape, weight.dtype), self._weights
        )
        self.loss_and_gradients.trace(shapes, self._specs)

    def new_variables(self) -> Any:
        """Initializes the variables from the task's own seed, and loads no checkpoint."""

        def initialize(key: jax.Array) -> Any:
            state, _ = trainer_lib.initialize_model_state(
                self._task,
                key,
                self._specs,
                discard_opt_states=True,
                do_init_checkpoint_rules=False,
                var_weight_hparams=self._weights,
            )
            return self._with_shardings(state.mdl_vars)

        return jax.jit(initialize)(jax.random.PRNGKey(self._task.train.random_seed))

    def unpadded(self, variables: Any) -> Any:
        """Undoes the padding with which Paxml makes a mesh divide its variables."""

        def cut(array: jax.Array, spec: Any) -> jax.Array:
            return array[tuple(map(slice, spec.shape))]

        shapes = self.metadata.unpadded_global_shapes.mdl_vars
        cut_all = jax.jit(lambda padded: self._with_shardings(jax.tree.map(cut, padded, shapes)))
        return cut_all(variables)

    def _with_shardings(self, variables: Any) -> Any:
        """Constrains the variables to their shardings, if there is a mesh."""
        if not py_utils.global_mesh_defined():
            return variables
        specs = self.metadata.partition_specs.mdl_vars
        return jax.tree.map(py_utils.with_sharding_constraint, variables, specs)

    def _loss_and_gradients(self, variables: Any, batch: Any) -> dict[str, jax.Array]:
        """Returns the loss, and the gradient of each floating-point parameter, by name."""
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
            shard = functools.partial(
                trainer_lib.reshard_input_based_on_rank_fn,
                task.train.inputs_split_mapping,
                task.model.mesh_axis_names,
            )
            batch = jax.tree.map(shard, batch)

        def loss(params: Any) -> Any:
            merged = type(variables)({**variables, base_layer.PARAMS: params})
            return loss_of(merged, batch, jax.random.PRNGKey(0))[0]

        with (
            jax.default_matmul_precision(self._precision),
            self._tracing_context(),
            self.survey.watching(),
        ):
            params = variables[base_layer.PARAMS]
            value, gradients = jax.value_and_grad(loss, allow_int=True)(params)
        float_gradients = {
            name: gradient
            for name, gradient in by_name(gradients).items()
            if jnp.issubdtype(gradient.dtype, jnp.floating)
        }
        return {LOSS: value} | float_gradients


def find_checkpoint(path: str) -> Any:
    """Returns the checkpoint at `path`, or the latest in a folder of them or in a job's folder."""
    resolved = epath.Path(path).resolve()  # Paxml doubles a relative path
    if not resolved.exists():
        raise ValueError(f"No checkpoint at {path}: it does not exist.")
    has_checkpoint_name = resolved.name.startswith(checkpoint_paths.CHECKPOINT_PREFIX)
    if has_checkpoint_name and checkpoint_paths.is_checkpoint_asset(resolved):
        return resolved

    for folder in (resolved / "checkpoints", resolved):
        if folder.is_dir():
            latest = checkpoint_paths.latest_checkpoint_if_exists(folder)
            if latest:
                return latest
    raise ValueError(
        f"No checkpoint in {path}. Give a folder named checkpoint_<step>, a folder of those, "
        "or a job's --job_log_dir."
    )


def restore_checkpoint(checkpoint: Any, metadata: Any, mesh: jax.sharding.Mesh | None) -> Any:
    """Returns a checkpoint's variables, padded as Paxml pads them.

    Args:
      checkpoint: The result of `find_checkpoint`.
      metadata: The model's `Model.metadata`.
      mesh: The mesh to shard the variables over, or None to leave them on the host.
    """
    state = checkpoint / checkpoint_paths.STATE_ITEM_NAME
    folder = state if state.exists() else checkpoint  # the oldest format has no such level
    is_ocdbt = folder.is_dir() and ocp.type_handlers.is_ocdbt_checkpoint(folder)
    has_folder_per_array = folder.is_dir() and any(
        entry.name.startswith("mdl_vars.") for entry in folder.iterdir()
    )

    shapes = metadata.padded_global_shapes
    unpadded = metadata.unpadded_global_shapes
    specs = metadata.partition_specs if mesh else None
    if has_folder_per_array:  # the only format in which the optimizer's state can be left unread
        shapes = shapes.to_eval_state()
        unpadded = unpadded.to_eval_state()
        if specs:
            specs = specs.to_eval_state()

    kinds = checkpoints.CheckpointType
    try:
        restored = checkpoints.restore_checkpoint(
            shapes,
            checkpoint.parent,
            global_mesh=mesh,
            checkpoint_type=kinds.GDA if has_folder_per_array or is_ocdbt else kinds.FLAX,
            state_specs=specs,
            step=checkpoint_paths.get_step_from_checkpoint_asset(checkpoint),
            state_unpadded_shape_dtype_struct=unpadded,
            tensorstore_use_ocdbt=is_ocdbt,
        )
    except (OSError, KeyError, ValueError) as error:
        cause = str(error).partition(". ")[0].splitlines()[0][:160]
        raise ValueError(
            f"{checkpoint} does not hold this model's variables ({cause}). "
            "Name the experiment, and the overrides, that wrote it."
        ) from error
    return restored.mdl_vars
