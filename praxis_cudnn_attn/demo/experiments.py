"""The demo's data and model, as stock Paxml experiments with no fused attention."""

from typing import Any

import jax
import jax.numpy as jnp
from paxml import base_experiment
from paxml.tasks.lm import model_params
from praxis import layers, pax_fiddle

from praxis_cudnn_attn.demo import help_text, reporting


class HelpTextData(base_experiment.BaseExperiment):
    """Gives an experiment packed rows of real text, so that it runs with no download."""

    MAX_SEQ_LEN = 512
    PERCORE_BATCH_SIZE: float = 4

    def datasets(self) -> list[Any]:
        return [
            pax_fiddle.Config(
                help_text.HelpText,
                name="train" if is_training else "held_out",
                is_training=is_training,
                batch_size=round(self.PERCORE_BATCH_SIZE * jax.local_device_count()),
                seq_len=self.MAX_SEQ_LEN,
                eval_loop_num_batches=4,
            )
            for is_training in (True, False)
        ]


class HelpTextLm(HelpTextData, model_params.TransformerLmSpmdAdafactor):
    """A byte-level language model on Python's help texts, which prints its loss as it goes."""

    NUM_LAYERS = 2
    MODEL_DIMS = 128
    HIDDEN_DIMS = 384
    DIMS_PER_HEAD = 64
    VOCAB_SIZE = help_text.VOCAB_SIZE
    FPROP_DTYPE = jnp.bfloat16
    ACTIVATION_CLS = layers.GELU
    USE_ROTARY_POSITION_EMB = True

    LEARNING_RATE = 5e-3
    STEPS_PER_RUN = 150  # each run trains until the step is the next multiple of this
    PRINT_EVERY_N_STEPS = 10
    CHECKPOINT_EVERY_N_STEPS = 50
    EVAL_INTERVAL_STEPS = 50

    def task(self) -> Any:
        task = super().task()
        model_params.set_default_adam(
            task, self.LEARNING_RATE, self.WEIGHT_DECAY, warmup_steps=20, decay_start=21
        )
        task.train.eval_skip_train = True
        task.train.variable_norm_summary = False
        return task

    def train_programs(self) -> list[Any]:
        return [reporting.TrainProgram(self.STEPS_PER_RUN, print_every=self.PRINT_EVERY_N_STEPS)]

    def eval_programs(self) -> list[Any]:
        return [reporting.EvalProgram(dataset) for dataset in self.eval_datasets()]
