"""The tile sizes of each program.

Each is the largest that compiles within the chip's shared memory and, in 16 bits with heads up to
128, with no register spilled. None has been timed: `python -m scripts.tune_triton` does that.
"""

from typing import NamedTuple

from praxis_cudnn_attn.attention.backends.triton.spec import Tiling, tile_side
from praxis_cudnn_attn.attention.types import Problem


class Tilings(NamedTuple):
    forward: Tiling
    query_gradient: Tiling
    key_gradients: Tiling
    bias_gradient: Tiling = Tiling(32, 32, 4, 1)

    @property
    def distance_gradient(self) -> Tiling:
        return self.query_gradient._replace(step=min(self.query_gradient.step, 32), stages=1)


def _row(*tilings: tuple[int, ...]) -> Tilings:
    return Tilings(*(Tiling(*tiling) for tiling in tilings))  # type: ignore[arg-type]


# No program holds more than 64 positions. With 128, the tiles at the edges of documents would make
# web rows cost 1.6 times their need.
_SQUARE, _SHALLOW = (64, 64, 4, 3), (64, 64, 4, 2)
_NARROW, _NARROW_TWICE = (64, 32, 4, 3), (64, 32, 4, 3, True)

# For 16-bit inputs: by the chip's generation, the head's width, and whether each tile also loads a
# bias, a dense mask or dropout's noise.
_TUNED = {
    (8, 64, False): _row(_SQUARE, _SHALLOW, _NARROW),
    (8, 64, True): _row(_SQUARE, _NARROW, _NARROW),
    (8, 128, False): _row(_SQUARE, _SHALLOW, (64, 32, 8, 3)),
    (8, 128, True): _row(_SQUARE, _NARROW, (64, 32, 8, 2, True)),
    (9, 64, False): _row(_SQUARE, _SHALLOW, _SHALLOW),
    (9, 64, True): _row(_SQUARE, _SHALLOW, _SHALLOW),
    (9, 128, False): _row(_SQUARE, _SHALLOW, _NARROW_TWICE),
    (9, 128, True): _row(_SQUARE, _SHALLOW, (64, 32, 8, 3)),
    (10, 64, False): _row(_SQUARE, _SHALLOW, _SHALLOW),
    (10, 64, True): _row(_SQUARE, _SHALLOW, _NARROW),
    (10, 128, False): _row(_SQUARE, _SHALLOW, _SHALLOW),
    (10, 128, True): _row(_SQUARE, _SHALLOW, _NARROW),
}

# For all else, by the bytes of one head. These fit the A100's 163 KiB of shared memory, and at
# twice the bytes, the 99 KiB of the GPUs that are not made for data centres.
_BY_BYTES = {
    256: _row((64, 64, 4, 2), (64, 32, 4, 2), (64, 32, 4, 2)),
    512: _row((64, 32, 4, 2), (64, 16, 4, 2), (64, 16, 4, 2, True)),
    1024: _row((32, 16, 4, 2), (16, 16, 4, 2), (16, 16, 4, 2, True), (16, 16, 4, 1)),
    2048: _row((16, 16, 4, 1), (16, 16, 4, 1), (16, 16, 4, 1, True), (16, 16, 4, 1)),
}


def for_problem(problem: Problem) -> Tilings:
    width, (generation, minor) = (
        max(64, tile_side(max(problem.head_dim, problem.value_size))),
        problem.target.capability,
    )
    has_room = generation in (9, 10) or (generation, minor) == (8, 0)
    loads_more = problem.has_bias or problem.mask.dense is not None or problem.formula.dropout_rate
    key = generation, width, bool(loads_more or problem.distance_terms)
    if has_room and problem.dtype.itemsize == 2 and key in _TUNED:
        return _TUNED[key]
    return _BY_BYTES[width * problem.dtype.itemsize * (1 if has_room else 2)]
