"""All that a Triton program is compiled for."""

import dataclasses
import math
from typing import NamedTuple

LOG2_E = math.log2(math.e)

# The rows of a side's facts, an int32 `[B,FACTS,L]` array. A position meets nothing outside the
# range from START to END, and nothing with another LABEL. POSITION is for a bias by distance.
START, END, LABEL, POSITION = range(FACTS := 4)

# What a mask leaves of a tile of logits: nothing, a part, or all of it.
EMPTY, EDGE, FULL = range(3)


class Tiling(NamedTuple):
    """A program holds `own` queries or keys, and steps over the other side `step` at a time."""

    own: int
    step: int
    warps: int
    stages: int  # how many steps' loads are in flight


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
    has_labels: bool  # whether ids or padding can leave holes in a range
    has_prefix: bool
    by_keys: bool  # whether a program's own side is the keys
    own: int
    step: int
    # How many query heads share a tile. Their queries form one list, in the order of their
    # positions, so a tile of 128 holds 32 positions of 4 heads, and loads their keys once.
    stacked: int
    splits: int  # how many programs divide one tile's sweep among them

    @property
    def extent(self) -> tuple[int, int, int]:
        return self.batch, self.q_len, self.kv_len

    @property
    def q_tile(self) -> int:
        return self.step if self.by_keys else self.own

    @property
    def kv_tile(self) -> int:
        return self.own if self.by_keys else self.step

    @property
    def q_tiles(self) -> int:
        return -(-self.q_len * self.stacked // self.q_tile)

    @property
    def kv_tiles(self) -> int:
        return -(-self.kv_len // self.kv_tile)

    @property
    def own_tiles(self) -> int:
        return self.kv_tiles if self.by_keys else self.q_tiles

    @property
    def other_tiles(self) -> int:
        return self.q_tiles if self.by_keys else self.kv_tiles

    @property
    def stacks(self) -> int:
        """How many lists of queries each row of the batch has."""
        return self.heads // self.stacked

    @property
    def programs(self) -> int:
        return self.batch * self.stacks * self.own_tiles * self.splits

    @property
    def side_by_side(self) -> int:
        """How many stacks start together. Few enough that their keys share the L2 cache."""
        return math.gcd(self.batch * self.stacks, 8)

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
    def dense_words(self) -> int:
        """In each row of the dense mask, which has a bit for each key."""
        return -(-self.kv_len // 32)

    @property
    def dropout_threshold(self) -> int:
        return int(self.dropout_rate * 2**32)

    @property
    def gain(self) -> float:
        """A logit is this positive number times a *score*.

        Programs hold scores, and so apply the scale or the cap in the product that `exp2` needs
        anyway. A score is the tanh under a cap, and otherwise, if it can be, the bare query·key.
        """
        has_bias = self.bias_batch or self.distances or self.has_slopes
        return self.logit_cap or (1.0 if has_bias or self.scale < 2**-20 else self.scale)


def tile_side(size: int) -> int:
    """Triton's tiles have sides that are powers of two, and its products need 16."""
    return max(16, 1 << (size - 1).bit_length())
