"""Rows too long for one GPU. docs/cluster.md says how to choose the mesh."""

from typing import Any

from paxml import experiment_registry
from praxis import layers, py_utils

from configs import gpt3


@experiment_registry.register
class Gpt3XlLongContext(gpt3.Gpt3Xl):
    """One row of 512k tokens, divided among eight GPUs."""

    MAX_SEQ_LEN = 512 * 1024
    PERCORE_BATCH_SIZE = 1 / 8
    USE_ROTARY_POSITION_EMB = True

    MESH = {"replica": 1, "data": 1, "seq": 8, "mdl": 1}
    ICI_MESH_SHAPE = None  # turns off the base class's annotations, which have no sequence axis

    def task(self) -> Any:
        """Returns the task, sharded over `MESH`."""
        task = super().task()
        mesh = {"ici_mesh_shape": list(self.MESH.values()), "mesh_axis_names": list(self.MESH)}
        task.model.set(**mesh)
        task.model.lm_tpl = layers.TransformerLm.set_sharding_params_v1(
            task.model.lm_tpl,
            replica_axis="replica",
            data_axis="data",
            seq_axis="seq",
            mdl_axis="mdl",
            training_optimized=True,
            **mesh,
        )
        rows = ("replica", "data")
        task.train.inputs_split_mapping = py_utils.NestedMap(map_1d=(rows,), map_2d=(rows, None))
        return task
