"""The experiments in configs/, made tiny, and printing their loss at every step."""

import re

import jax
import jax.numpy as jnp
from paxml import experiment_registry
from paxml.tasks.lm import model_params
from paxml.tasks.lm.params import lm_cloud
from praxis import decoder_hparams, layers, pax_fiddle

from configs import glam, gpt3, long_context
from praxis_cudnn_attn import CudnnAttentionMixin, CudnnDotProductAttention, Mask, demo
from tests.support import subclasses


class Tiny:
    """A mixin that shrinks an experiment, and trains it for three steps."""

    NUM_LAYERS = 2
    MODEL_DIMS = HIDDEN_DIMS = 32
    DIMS_PER_HEAD = 16
    VOCAB_SIZE = 256
    MAX_SEQ_LEN = 64
    PERCORE_BATCH_SIZE = 1
    # In float32, equal runs agree to four digits, and lost optimizer state would show.
    FPROP_DTYPE = jnp.float32
    CUDNN_ATTENTION_BACKEND = "blockwise"

    STEPS_PER_RUN = 3
    PRINT_EVERY_N_STEPS = 1
    CHECKPOINT_EVERY_N_STEPS = 3
    train_programs = demo.HelpTextLm.train_programs

    def task(self):
        task = super().task()
        model_params.set_default_adam(task, 0.02, 0.0, warmup_steps=0, decay_start=1)
        task.train.eval_skip_train = True
        task.train.variable_norm_summary = False
        task.train.learner.grad_norm_individual_vars = False
        return task


@experiment_registry.register
class Dense(Tiny, gpt3.Gpt3Xl):
    ICI_MESH_SHAPE = [1, 4, 2]


@experiment_registry.register
class Glam(Tiny, glam.Glam):
    NUM_EXPERTS = 2
    ICI_MESH_SHAPE = [4, 2, 1]


@experiment_registry.register
class LongContext(Tiny, long_context.Gpt3XlLongContext):
    MESH = {"replica": 1, "data": 2, "seq": 2, "mdl": 1}
    STEPS_PER_RUN = 100_000
    CHECKPOINT_EVERY_N_STEPS = 20


@experiment_registry.register
class WithoutMixin(Tiny, demo.HelpTextLm):
    """The demo's model on stock attention, which most of the experiments below start from."""

    NUM_LAYERS = 1
    FPROP_DTYPE = jnp.bfloat16
    CUDNN_ATTENTION_BACKEND = None


@experiment_registry.register
class Packed(CudnnAttentionMixin, WithoutMixin):
    """The same model, fused by the mixin."""

    USE_CUDNN_FLASH_ATTENTION = True
    MAX_SEQ_LEN = 256


class OnlyCausal(CudnnDotProductAttention):
    """A faulty layer, which ignores the mask that it is given."""

    def _dot_atten(self, query, key, value, atten_mask, relative_bias=None):
        return super()._dot_atten(query, key, value, Mask(causal=True), relative_bias)


@experiment_registry.register
class DropsTheMask(WithoutMixin):
    MAX_SEQ_LEN = 256

    def task(self):
        task = super().task()
        stack = task.model.lm_tpl.stacked_transformer_tpl
        stack.transformer_layer_params_tpl.tr_atten_tpl.cls = OnlyCausal
        return task


def losses(output):
    """Returns the loss at each step that a job's output shows."""
    return {int(step): float(loss) for step, loss in re.findall(r"step +(\d+)  loss (\S+)", output)}


@experiment_registry.register
class Decodes(Packed):
    def decode_datasets(self):
        return self.eval_datasets()

    def task(self):
        task = super().task()
        task.model.decoder_tpl.set(seqlen=64, max_decode_steps=8, fprop_for_prefix=True)
        return task


@experiment_registry.register
class DecodesAtLength(Decodes):
    def task(self):
        task = super().task()
        task.model.decoder_tpl.set(seqlen=2**18, max_decode_steps=2**18 - 56)
        return task


@experiment_registry.register
class Samples(Decodes):
    def task(self):
        task = super().task()
        task.model.decoder_tpl = decoder_hparams.SampleDecoderHParams(
            seqlen=64, max_decode_steps=8, fprop_for_prefix=True, num_samples=3, k=4
        )
        return task


@experiment_registry.register
class TwoObstacles(WithoutMixin):
    """Both its summaries and its kind of dropout keep its fused layer on stock attention."""

    def task(self):
        task = super().task()
        task.summary_verbosity = 4
        stack = task.model.lm_tpl.stacked_transformer_tpl.set(atten_dropout_prob=0.1)
        atten = stack.transformer_layer_params_tpl.tr_atten_tpl.set(cls=CudnnDotProductAttention)
        atten.dropout_tpl.noise_shape_broadcast_dims = [1]
        return task


@experiment_registry.register
class Lone(WithoutMixin):
    """Only the attention layer is fused, so the model still builds a T×S mask."""

    def task(self):
        task = super().task()
        stack = task.model.lm_tpl.stacked_transformer_tpl
        stack.transformer_layer_params_tpl.tr_atten_tpl.cls = CudnnDotProductAttention
        return task


@experiment_registry.register
class HandsOn(WithoutMixin):
    """Its attention is a team's own class, which hands the mask on untouched."""

    ATTENTION = subclasses.QkNorm

    def task(self):
        task = super().task()
        stack = task.model.lm_tpl.stacked_transformer_tpl
        stack.transformer_layer_params_tpl.tr_atten_tpl.cls = self.ATTENTION
        return task


@experiment_registry.register
class Reads(HandsOn):
    """Its attention reads the probabilities."""

    ATTENTION = subclasses.ReadsTheProbabilities


@experiment_registry.register
class OnlyEvaluates(Decodes):
    """As Paxml's LLaMA7B, it has no training data, and nothing else describes its batches."""

    def datasets(self):
        return [dataset for dataset in super().datasets() if not dataset.is_training]

    def task(self):
        task = super().task()
        task.train.always_use_train_for_model_init = False
        task.model.lm_tpl.stacked_transformer_tpl.atten_dropout_prob = 0.1
        return task


class GpuCudnnFusedDotProductAttention(layers.DotProductAttention):
    """Stands for the class of this name at Praxis's git head, which 1.4.0 lacks."""

    __module__ = "praxis.layers.gpu_fast_attention"
    is_causal: bool = True

    def _dot_atten(self, query, key, value, atten_mask, relative_bias=None):
        options = {"is_causal": self.is_causal, "implementation": "cudnn"}
        return jax.nn.dot_product_attention(query, key, value, **options), None


@experiment_registry.register
class PraxisKernel(HandsOn):
    ATTENTION = GpuCudnnFusedDotProductAttention


@experiment_registry.register
class EqualKeys(lm_cloud.LmCloudSpmd2B):
    """Pax's synthetic rows repeat one token, and no embedding tells their positions apart."""

    NUM_LAYERS = PERCORE_BATCH_SIZE = 1
    MODEL_DIMS = HIDDEN_DIMS = MAX_SEQ_LEN = VOCAB_SIZE = 32
    DIMS_PER_HEAD = 16
    ICI_MESH_SHAPE = [1, 1, 1]
    FPROP_DTYPE = jnp.float32
    ATTEN_LOGIT_CAP = 0.0

    def task(self):
        task = super().task()
        task.model.lm_tpl.position_emb_tpl = None
        stack = task.model.lm_tpl.stacked_transformer_tpl
        attention = getattr(stack, "block", stack).transformer_layer_params_tpl.tr_atten_tpl
        attention.relative_bias_tpl = pax_fiddle.Config(layers.RelativeBias)
        return task
