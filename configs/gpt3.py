"""Dense models with GPT-3's sizes."""

from typing import Any

from paxml import experiment_registry
from paxml.tasks.lm import model_params
from praxis import layers

from praxis_cudnn_attn import CudnnAttentionMixin
from praxis_cudnn_attn.demo import HelpTextData


@experiment_registry.register
class Gpt3Xl(CudnnAttentionMixin, HelpTextData, model_params.TransformerLmSpmdAdafactor):
    """1.3B parameters, on eight GPUs."""

    USE_CUDNN_FLASH_ATTENTION = True

    NUM_LAYERS = 24
    MODEL_DIMS = 2048
    HIDDEN_DIMS = 4 * MODEL_DIMS
    DIMS_PER_HEAD = 128
    VOCAB_SIZE = 32_000
    ACTIVATION_CLS = layers.GELU
    ATTEN_LOGIT_CAP = 0.0  # as in GPT-3

    MAX_SEQ_LEN = 2048
    PERCORE_BATCH_SIZE: float = 4
    LEARNING_RATE = 2e-4

    ICI_MESH_SHAPE: Any = [1, 8, 1]
    USE_REPEATED_LAYER = True
    # Saves attention's output, so that the backward pass does not run the kernel again.
    CHECKPOINT_POLICY = layers.AutodiffCheckpointType.SAVE_CONTEXT

    def task(self) -> Any:
        """Returns the base class's task, with Adam in the place of Adafactor."""
        task = super().task()
        model_params.set_default_adam(task, self.LEARNING_RATE, self.WEIGHT_DECAY)
        return task


@experiment_registry.register
class Gpt3Small(Gpt3Xl):
    """About 110M parameters, on one GPU."""

    NUM_LAYERS = 12
    MODEL_DIMS = 768
    HIDDEN_DIMS = 4 * MODEL_DIMS
    DIMS_PER_HEAD = 64
    LEARNING_RATE = 6e-4
    ICI_MESH_SHAPE = [1, 1, 1]
