"""A mixed batch on a kernel that takes only whole rows, such as `blockwise`."""

import dataclasses
import functools
from typing import NoReturn

import jax
import jax.numpy as jnp
from jax import Array, lax

from praxis_cudnn_attn.attention import masks
from praxis_cudnn_attn.attention.kernels import Kernel, Nothing, Prepare
from praxis_cudnn_attn.attention.kv_cache import Cache
from praxis_cudnn_attn.attention.masks import Mask
from praxis_cudnn_attn.attention.types import Operands, Result, Saved

# A row's tokens go in pieces of these sizes: for a prompt, for drafts, and for a single token.
_PIECES = 128, 16, 1


@dataclasses.dataclass
class RowByRow(Kernel):
    prepare: Prepare
    mask: Mask

    def forward(self, operands: Operands) -> Result:
        starts, tokens = operands.cache.query_starts, operands.query.shape[1]
        assert starts is not None
        sizes = sorted({min(size, tokens) for size in _PIECES}, reverse=True)

        def add_row(row: Array, result: Result) -> Result:
            state = jnp.zeros_like(starts[0]), result
            for size, smaller in zip(sizes, [*sizes[1:], 0], strict=True):
                # A piece that would be mostly empty is left to the next size.
                end = starts[row + 1] - starts[row] - min(2 * smaller, size - 1, smaller**2)
                add = functools.partial(self._add_piece, operands, row, size)
                state = lax.while_loop(lambda state, end=end: state[0] < end, add, state)  # type: ignore[misc]
            return state[1]

        result: Result = lax.fori_loop(0, len(starts) - 1, add_row, Nothing().forward(operands))
        return result

    def backward(self, operands: Operands, saved: Saved) -> NoReturn:
        raise NotImplementedError("A mixed batch has no backward pass.")

    def _add_piece(
        self, operands: Operands, row: Array, size: int, state: tuple[Array, Result]
    ) -> tuple[Array, Result]:
        (done, result), starts = state, operands.cache.query_starts
        assert starts is not None
        place = done + jnp.arange(size, dtype=jnp.int32)
        token, is_beyond = starts[row] + place, starts[row] + place >= starts[row + 1]

        def cut(array: Array, letters: str) -> Array:
            if letters[0] == "b" and len(array) > 1:
                array = lax.dynamic_index_in_dim(array, row)
            axis = letters.find("t")
            return array if axis < 0 else jnp.take(array, place, axis, mode="clip")

        mask = masks.map_arrays(masks.with_key_ids(self.mask), cut)
        mask = masks.hide_queries(masks.shifted(mask, done), is_beyond[None])
        # To read a row of an ordinary cache where it lies, take it for one page.
        table = operands.cache.page_table
        table = jnp.full((1, 1), row, jnp.int32) if table is None else cut(table, "bu")
        piece = operands._replace(query=None, key=None, value=None, cache=Cache()).map(cut)  # type: ignore[arg-type]
        piece = piece._replace(
            query=jnp.take(operands.query, token, 1, mode="clip"),
            key=operands.key,
            value=operands.value,
            cache=dataclasses.replace(operands.cache, page_table=table, query_starts=None),
        )
        out, lse = self.prepare(mask, piece).forward(piece)
        token = jnp.where(is_beyond, operands.query.shape[1], token)
        lse = jax.tree.map(
            lambda old, new: old.at[..., token].set(new, mode="drop"), result.lse, lse
        )
        return done + size, Result(result.out.at[:, token].set(out, mode="drop"), lse)
