"""All that a Triton program is compiled for."""

import dataclasses
import math
from typing import Any

from praxis_cudnn_attn.attention.masks.analysis import LABEL_GROUP

LOG2_E = math.log2(math.e)

# What a mask leaves of a tile of logits: nothing, a part, or all of it.
EMPTY, EDGE, FULL = range(3)

# About two for each multiprocessor of a large GPU. With fewer programs, sweeps are split.
_ENOUGH_PROGRAMS = 256
_FEWEST_TILES_A_SPLIT = 8


@dataclasses.dataclass(frozen=True)
class Strides:
    """How far apart a term's entries lie along each axis. It is 0 along one that they share."""

    row: int
    head: int
    query: int
    key: int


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
    kinds_batch: int  # this and the next are 0 if the ranges alone tell each tile's kind
    kinds_heads: int
    has_labels: bool  # whether ids or padding can leave holes in a range
    has_prefix: bool
    # How a tile learns which keys no query sees: from the "ranges", the "labels" of padding, an
    # array of "flags" that has `unused_heads` heads, or by asking each of its "queries".
    unused_from: str
    unused_heads: int
    by_keys: bool  # whether a program's own side is the keys
    own: int
    step: int
    warps: int
    stages: int
    # How many query heads share a tile. Their queries form one list, in the order of their
    # positions, so a tile of 128 holds 32 positions of 4 heads, and loads their keys once.
    stacked: int
    splits: int  # how many programs divide one tile's sweep among them
    stored_heads: int  # of the keys. If they are more than `kv_heads`, a run of them is read
    is_float32: bool = False
    is_decoding: bool = False
    rounds_keys: bool = False  # to TF32, and the values too, which XLA would do in a copy
    page_size: int = 0  # this and the next are 0 unless the keys and values are in pages
    pages: int = 0
    key_scale: Strides | None = None  # if there is one. A page counts as a row
    value_scale: Strides | None = None
    key_format: str = ""  # for FP8, which comes as bytes: see `operations.from_fp8`
    value_format: str = ""
    is_latent: bool = False
    is_mixed: bool = False  # `q_len` is then all of the tokens, and each row has its own length
    # The Triton functions that `translate` wrote for the call's pairwise functions, if it has them.
    mask_function: Any = None
    score_function: Any = None
    score_pull_back: Any = None
    strides: tuple[Strides, ...] = ()  # of the mask function's terms, and then the score function's
    mask_terms: int = 0  # how many of them are the first's
    # Only for `passes.term_gradient`: the function for one lookup's gradient, and its term.
    term_pull_back: Any = None
    term: int = 0
    table_size: int = 0  # or, for lookups at fixed places, how many there are
    # Those are summed by "position", into `[B,N,places,own side]`. A small table is summed by each
    # "program", into `[B,N,tiles,entries]`. A larger one starts as zeros of its own shape, and gets
    # an atomic sum for each "diagonal" of a tile, or if few logits share entries, each "logit".
    sums_by: str = ""
    heads_a_kind: int = 1  # only for `passes.classify`: how many heads share each of its results

    @property
    def own_len(self) -> int:
        return self.kv_len if self.by_keys else self.q_len

    @property
    def other_len(self) -> int:
        return self.q_len if self.by_keys else self.kv_len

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
    def other_stacked(self) -> int:
        """How many of the other side's entries share a position."""
        return self.stacked if self.by_keys else 1

    @property
    def label_groups(self) -> int:
        return -(-self.other_len // LABEL_GROUP)

    @property
    def label_groups_a_tile(self) -> int:
        """A power of two that covers those of any tile of the other side."""
        may_straddle = self.step % self.other_stacked > 0
        count = -(-self.step // (self.other_stacked * LABEL_GROUP)) + may_straddle
        return 1 << (count - 1).bit_length()

    @property
    def stacks(self) -> int:
        """How many lists of queries each row of the batch has."""
        return self.heads // self.stacked

    @property
    def kinds_stacks(self) -> int:
        return self.stacks if self.kinds_heads > 1 else 1

    @property
    def kinds_tiles(self) -> int:
        """For how many of the own side's tiles each stack has kinds."""
        return self.places if self.is_mixed else self.own_tiles

    @property
    def programs(self) -> int:
        return (
            self.stacks
            * self.splits
            * (self.places if self.is_mixed else self.batch * self.own_tiles)
        )

    @property
    def places(self) -> int:
        """The most tiles that a mixed batch's rows can need. Each may end in a part of one."""
        return self.q_len * self.stacked // self.own + self.batch

    @property
    def splits_to_fill_the_chip(self) -> int:
        wanted = -(-_ENOUGH_PROGRAMS // self.programs)
        return max(min(wanted, self.other_tiles // _FEWEST_TILES_A_SPLIT), 1)

    @property
    def side_by_side(self) -> int:
        """How many stacks start together. Few enough that their keys share the L2 cache."""
        return math.gcd(self.batch * self.stacks, 8)

    @property
    def group(self) -> int:
        return self.heads // self.kv_heads

    @property
    def head_width(self) -> int:
        """In a latent cache, a key is loaded as its value and then the rest."""
        return self.value_width if self.is_latent else tile_side(self.head_dim)

    @property
    def key_dim(self) -> int:
        """How much of a key goes into `head_width`."""
        return self.value_dim if self.is_latent else self.head_dim

    @property
    def loads_more_of_a_key(self) -> bool:
        return self.is_latent or self.key_scale is not None

    @property
    def rest_width(self) -> int:
        return tile_side(self.head_dim - self.key_dim)

    @property
    def value_width(self) -> int:
        return tile_side(self.value_dim)

    @property
    def table_column_bits(self) -> int:
        return max((self.table_size - 1).bit_length() // 2, 4)

    @property
    def table_columns(self) -> int:
        return 1 << self.table_column_bits

    @property
    def table_rows(self) -> int:
        return tile_side(-(-self.table_size // self.table_columns))

    @property
    def pages_a_row(self) -> int:
        return self.kv_len // self.page_size if self.page_size else 0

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
        is_bare = not (self.bias_batch or self.score_function) and self.scale >= 2**-20
        return self.logit_cap or (self.scale if is_bare else 1.0)

    @property
    def weightless_gap(self) -> float:
        """A power of two. A score that lies this far below another has no weight beside it."""
        return 2.0 ** max(min(math.ceil(math.log2(256 / self.gain)), 100), -100)


def tile_side(size: int) -> int:
    """Triton's tiles have sides that are powers of two, and its products need 16."""
    return max(16, 1 << (size - 1).bit_length())
