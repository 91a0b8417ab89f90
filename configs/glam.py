"""A mixture of experts, with GLaM's extra logit and relative bias."""

import math
from typing import Any

from paxml import experiment_registry
from paxml.tasks.lm import model_params
from praxis.layers import glam

from configs import gpt3

_MORE_THAN_ANY_BATCH_NEEDS = 2**30  # so that `min_group_size` alone decides the number of groups
_ROW_OF_A_GROUP = 2048  # how many tokens of each row a routing group takes, if that divides a row


@experiment_registry.register
class Glam(gpt3.Gpt3Small):
    """Eight experts in every second layer, one on each of eight GPUs."""

    NUM_EXPERTS = 8
    ICI_MESH_SHAPE = [1, 8, 1]

    def task(self) -> Any:
        """Replaces the dense model with GLaM's, and sets the size of its routing groups."""
        # The mixin converts after this returns, so the new template is fused too.
        task = super().task()
        task.model.lm_tpl = glam.GlamUniTransformerLmHParams(
            vocab_size=self.VOCAB_SIZE,
            model_dim=self.MODEL_DIMS,
            ff_dim=self.HIDDEN_DIMS,
            attention_num_heads=self.MODEL_DIMS // self.DIMS_PER_HEAD,
            attention_key_value_dim=self.DIMS_PER_HEAD,
            num_transformer_layers=self.NUM_LAYERS,
            moe=True,
            e_dim=self.NUM_EXPERTS,
            num_groups=_MORE_THAN_ANY_BATCH_NEEDS,
            capacity_factor=2.0,
            checkpoint_policy=self.CHECKPOINT_POLICY,
        )
        # Routing takes memory that grows with the square of a group's tokens. So longer rows get
        # more groups, where Praxis would make each one larger.
        rows = self.PERCORE_BATCH_SIZE * math.prod(self.ICI_MESH_SHAPE) / self.ICI_MESH_SHAPE[1]
        length = self.MAX_SEQ_LEN if self.MAX_SEQ_LEN % _ROW_OF_A_GROUP else _ROW_OF_A_GROUP
        tokens = round(rows * length)
        task.model.lm_tpl.stacked_transformer_tpl.block.min_group_size = tokens
        model_params.set_sharding_annotations_v1(task, True, self.ICI_MESH_SHAPE)
        return task
