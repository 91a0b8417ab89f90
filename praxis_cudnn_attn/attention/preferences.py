"""The forms that take any mask, whatever its arrays hold. Each is the only one of its backend."""

import functools
import math

import jax.numpy as jnp
from jax import Array
from jax.export import is_symbolic_dim

from praxis_cudnn_attn.attention.backends import blockwise
from praxis_cudnn_attn.attention.backends.row_by_row import RowByRow
from praxis_cudnn_attn.attention.backends.triton import backend as triton
from praxis_cudnn_attn.attention.dispatch.form import Contest, Form, Share
from praxis_cudnn_attn.attention.kernels import Kernel
from praxis_cudnn_attn.attention.types import Problem, Refusal

# In AXLearn's published timings on an H100, XLA beat a kernel like our Triton one on a cache of
# this size: one row of 32k keys with one head of 128. On larger ones the kernel won.
_SMALL_CACHE_BYTES = 16 * 2**20

# Up to this many logits a head, `auto` prefers the dense product to `blockwise`. On a CPU that was
# measured to be faster. The accelerator's figure is an estimate.
_SHORT_ON_CPU = 256**2
_SHORT_ON_ACCELERATOR = 1024**2


class Triton(Form):
    backend = "triton"

    def why_unsuited(self, problem: Problem) -> Refusal | None:
        if not problem.is_decoding or problem.is_served or is_symbolic_dim(problem.batch):
            return None
        slot = problem.kv_heads * (problem.head_dim + problem.value_size) * problem.dtype.itemsize
        if problem.batch * problem.kv_len * slot > _SMALL_CACHE_BYTES:
            return None
        return self.passed_over("XLA is reported to be faster on a cache this small")

    def describe(self, problem: Problem) -> str:
        if problem.is_decoding:
            return "decoding: only the live keys, split among programs"
        return "only the tiles that the mask leaves alive"

    def build(self, share: Share) -> Kernel:
        return triton.kernel(share.problem, share.tuned, share.mask, share.operands)

    def logits_computed(self, share: Share) -> dict[str, Array]:
        return triton.programs(share.problem, share.tuned, share.mask).visited_logits(
            share.operands
        )


class Blockwise(Form):
    backend = "blockwise"

    def why_unsuited(self, problem: Problem) -> Refusal | None:
        if not problem.is_decoding or problem.is_served:
            return None
        if problem.target.platform != "cpu":
            return self.passed_over("while decoding, each turn of its loop would wait for the host")
        if problem.kv_len <= blockwise.SMALLEST_SIDE:
            return self.passed_over("a cache this short has no tile to skip")
        return None

    def why_auto_skips(self, problem: Problem, contest: Contest) -> Refusal | None:
        limit = _SHORT_ON_CPU if problem.target.platform == "cpu" else _SHORT_ON_ACCELERATOR
        is_long = problem.q_len * problem.kv_len > limit
        if is_long or problem.sequence_is_sharded or problem.has_cache:
            return None
        return Refusal(
            "rows this short are not worth its loop", "use backend='blockwise' to save memory"
        )

    def describe(self, problem: Problem) -> str:
        return "tiles, skipping the empty ones"

    def build(self, share: Share) -> Kernel:
        tiles = functools.partial(blockwise.kernel, share.problem, is_a_branch=share.is_a_branch)
        if share.operands.cache.query_starts is not None:
            return RowByRow(tiles, share.mask)
        return tiles(share.mask, share.operands)

    def logits_computed(self, share: Share) -> dict[str, Array]:
        if not isinstance(tiles := self.build(share), blockwise.Tiles):
            return {}
        each = share.operands.query.shape[0] * tiles.queries.tile * tiles.keys.tile
        return {"both passes": tiles.live(share.operands).sum(dtype=jnp.float32) * each}


class Stock(Form):
    backend = "stock"

    def describe(self, problem: Problem) -> str:
        return "dense T×S logits"

    def build(self, share: Share) -> Kernel:
        raise TypeError("The stock backend has no kernel. Call `stock.attend`.")

    def logits_computed(self, share: Share) -> dict[str, Array]:
        return {"both passes": jnp.float32(math.prod(share.operands.extent))}
