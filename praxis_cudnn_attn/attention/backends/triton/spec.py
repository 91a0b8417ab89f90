"""All that a Triton program is compiled for."""

import dataclasses
import math
from typing import NamedTuple

LOG2_E = math.log2(math.e)

# The tile loop starts at a multiple of this, so that loads along the sequence can be wide.
ALIGNMENT = 16

# The rows of a side's facts, an int32 `[B,FACTS,L]` array. The first three are its `Ranges`.
START, END, EXACT, ID, POSITION = range(FACTS := 5)


class Tiling(NamedTuple):
    """A program holds `own` positions of one side, and steps over the other `step` at a time."""

    own: int
    step: int
    warps: int
    stages: int  # how many steps' loads are in flight
    # For the keys' and values' gradients: whether they take a sweep each, to save registers.
    sweeps_twice: bool = False


@dataclasses.dataclass(frozen=True)
class Spec:
    batch: int
    q_len: int
    kv_len: int
    heads: int
    kv_heads: int
    head_dim: int
    value_dim: int
    scale: float
    logit_cap: float  # 0 for none
    dropout_rate: float
    precision: str  # "tf32" or "ieee", for float32 inputs
    bias_batch: int  # this and the next are 0 without a bias
    bias_heads: int
    dense_batch: int  # this and the next are 0 without `Mask.dense`
    dense_heads: int
    distances: int  # how many a bias by distance has a table for, or 0
    buckets: int
    has_slopes: bool
    may_be_inexact: bool  # False if the ranges say everything, whatever the data
    by_keys: bool  # whether a program's own side is the keys
    own: int
    step: int
    sweeps_twice: bool

    @property
    def own_len(self) -> int:
        return self.kv_len if self.by_keys else self.q_len

    @property
    def other_len(self) -> int:
        return self.q_len if self.by_keys else self.kv_len

    @property
    def own_tiles(self) -> int:
        return -(-self.own_len // self.own)

    @property
    def other_tiles(self) -> int:
        return -(-self.other_len // self.step)

    @property
    def short_step(self) -> int:
        """For tiles that need the whole mask, which takes more registers than a range does."""
        return max(16, self.step // 4)

    @property
    def group(self) -> int:
        return self.heads // self.kv_heads

    @property
    def head_width(self) -> int:
        return tile_side(self.head_dim)

    @property
    def value_width(self) -> int:
        return tile_side(self.value_dim)

    @property
    def bucket_width(self) -> int:
        return tile_side(self.buckets + 1)

    @property
    def dense_bytes(self) -> int:
        """In each row of the dense mask, which has a bit for each key."""
        return -(-self.kv_len // 8)

    @property
    def dropout_threshold(self) -> int:
        return int(self.dropout_rate * 2**32)

    @property
    def unit(self) -> float:
        """Logits are held times this, which saves a product before each `exp2`.

        A bias may be so large that scaling it would round the rest of the logit away.
        """
        return 1.0 if self.bias_batch or self.distances or self.has_slopes else LOG2_E


def tile_side(size: int) -> int:
    """Triton's tiles have sides that are powers of two, and its products need 16."""
    return max(16, 1 << (size - 1).bit_length())
