"""Reads a model's variables from one of Paxml's checkpoints. Nothing is written."""

from typing import Any

import jax
import orbax.checkpoint as ocp
from etils import epath
from paxml import checkpoint_paths, checkpoints


def find(path: str) -> Any:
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


def restore(checkpoint: Any, metadata: Any, mesh: jax.sharding.Mesh | None) -> Any:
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
