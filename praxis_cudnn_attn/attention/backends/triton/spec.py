"""`Spec`, which holds all the constants for which a Triton program is compiled."""

import dataclasses
import math
from typing import Any

from praxis_cudnn_attn.attention.masks.analysis import LABEL_GROUP

LOG2_E = math.log2(math.e)

# The *kinds* of tile, by how much of its logits the mask allows: none, a part, or all.
EMPTY, EDGE, FULL = range(3)

# About two for each multiprocessor of a large GPU. With fewer programs, sweeps are split.
_ENOUGH_PROGRAMS = 256
_FEWEST_TILES_PER_SPLIT = 8


@dataclasses.dataclass(frozen=True)
class Strides:
    """How far apart the entries of a term or a scale lie along each axis.

    The stride is 0 along an axis that the array is broadcast over.
    """

    row: int
    head: int
    query: int
    key: int


@dataclasses.dataclass(frozen=True)
class Spec:
    """The sizes and features of one program.

    Triton gets this as a `constexpr`, so a test of a field or a property costs nothing at run time.
    The docstring of this package explains the own side, sweeps, stacks and splits.
    """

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

    # The first two axes of the bias, or 0 if there is none.
    bias_batch: int
    bias_heads: int
    # The same for `Mask.dense`.
    dense_batch: int
    dense_heads: int
    # The same for the array of the tiles' kinds. They are 0 if the ranges alone tell each kind.
    kinds_batch: int
    kinds_heads: int

    has_labels: bool  # whether ids or padding can leave holes in a range
    has_prefix: bool
    # How a tile learns which keys no query sees: from the "ranges", from the "labels" of padding,
    # from an array of "flags" that has `unused_heads` heads, or from the mask of its own "queries".
    unused_from: str
    unused_heads: int

    by_keys: bool  # whether a program's own side is the keys
    own: int  # the size of a tile of the own side
    step: int  # the size of a tile of the other side
    warps: int
    stages: int
    # How many query heads share a tile. Their queries form one list, in the order of their
    # positions, so a tile of 128 holds 32 positions of 4 heads, and loads their keys once.
    stacked: int
    splits: int  # how many programs divide one tile's sweep among them

    # How many heads the array of keys has. If that is more than `kv_heads`, the program reads
    # `kv_heads` of them, from `Arrays.first_head` on.
    stored_heads: int
    is_decoding: bool = False
    # Whether the program rounds keys and values to TF32. XLA would copy a cache to do that.
    rounds_keys: bool = False

    # These describe a cache, in the terms of `kv_cache`.
    page_size: int = 0  # this and the next are 0 unless the keys and values are in pages
    pages: int = 0
    key_scale: Strides | None = None  # None if there is no scale. A page counts as a row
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
    mask_terms: int = 0  # how many of those terms are the mask function's

    # These five are only for `passes.term_gradient`, whose docstring explains `sums_by`.
    term_pull_back: Any = None  # the function that gives the gradient at one `translate.Site`
    term: int = 0  # the number of that site's term, as an index into `strides`
    table_size: int = 0  # the entries of the term's table, or the site's number of fixed indices
    sums_by: str = ""  # "position", "program", "diagonal" or "logit"
    sums_finely: bool = False  # whether a program's own table needs more than TF32's 11 bits

    heads_per_kind: int = 1  # only for `passes.classify`: how many heads share each of its results

    @property
    def own_len(self) -> int:
        """How many positions a row has on the own side."""
        return self.kv_len if self.by_keys else self.q_len

    @property
    def other_len(self) -> int:
        """How many positions a row has on the other side."""
        return self.q_len if self.by_keys else self.kv_len

    @property
    def q_tile(self) -> int:
        """How many queries a tile holds, counting each stacked head's."""
        return self.step if self.by_keys else self.own

    @property
    def kv_tile(self) -> int:
        """How many keys a tile holds."""
        return self.own if self.by_keys else self.step

    @property
    def q_tiles(self) -> int:
        """How many tiles the queries of one stack fill."""
        return ceil_div(self.q_len * self.stacked, self.q_tile)

    @property
    def kv_tiles(self) -> int:
        """How many tiles the keys of one row fill."""
        return ceil_div(self.kv_len, self.kv_tile)

    @property
    def own_tiles(self) -> int:
        """How many tiles the own side fills."""
        return self.kv_tiles if self.by_keys else self.q_tiles

    @property
    def other_tiles(self) -> int:
        """How many tiles the other side fills."""
        return self.q_tiles if self.by_keys else self.kv_tiles

    @property
    def other_stacked(self) -> int:
        """How many of the other side's entries share a position."""
        return self.stacked if self.by_keys else 1

    @property
    def label_groups(self) -> int:
        """How many groups of `LABEL_GROUP` positions the other side has."""
        return ceil_div(self.other_len, LABEL_GROUP)

    @property
    def label_groups_per_tile(self) -> int:
        """How many label groups a program reads for a tile of the other side: a power of two."""
        count = ceil_div(self.step, self.other_stacked * LABEL_GROUP)
        if self.step % self.other_stacked > 0:  # a tile may then straddle one more group
            count += 1
        return next_power_of_two(count)

    @property
    def stacks(self) -> int:
        """How many lists of queries each row of the batch has."""
        return self.heads // self.stacked

    @property
    def kinds_stacks(self) -> int:
        """How many stacks the array of kinds has. It is 1 if all heads share their kinds."""
        return self.stacks if self.kinds_heads > 1 else 1

    @property
    def kinds_tiles(self) -> int:
        """How many tiles of the own side the array of kinds has for each stack."""
        return self.places if self.is_mixed else self.own_tiles

    @property
    def programs(self) -> int:
        """How many copies of the program are launched."""
        tiles_of_all_rows = self.places if self.is_mixed else self.batch * self.own_tiles
        return self.stacks * self.splits * tiles_of_all_rows

    @property
    def places(self) -> int:
        """The most tiles of queries that the rows of a mixed batch can need together.

        The rows' tiles form one list, and a *place* is an index into it. Each row may end in a tile
        that is only partly filled.
        """
        return self.q_len * self.stacked // self.own + self.batch

    @property
    def splits_to_fill_the_chip(self) -> int:
        """How many splits would keep a large GPU busy, without making any of them very short."""
        wanted = ceil_div(_ENOUGH_PROGRAMS, self.programs)
        most = self.other_tiles // _FEWEST_TILES_PER_SPLIT
        return max(min(wanted, most), 1)

    @property
    def side_by_side(self) -> int:
        """How many stacks start together. They are few enough that their keys share L2 cache."""
        return math.gcd(self.batch * self.stacks, 8)

    @property
    def group(self) -> int:
        """How many query heads share a key head."""
        return self.heads // self.kv_heads

    @property
    def key_dim(self) -> int:
        """The size of the main part of a key, which is all of it except in a latent cache.

        A latent key is loaded in two parts: the numbers that are also its value, and the rest.
        """
        return self.value_dim if self.is_latent else self.head_dim

    @property
    def head_width(self) -> int:
        """The width of a tile that holds the main part of the keys, or of the queries."""
        return tile_side(self.key_dim)

    @property
    def rest_width(self) -> int:
        """The width of a tile that holds the rest of the latent keys, or of their queries."""
        return tile_side(self.head_dim - self.key_dim)

    @property
    def value_width(self) -> int:
        """The width of a tile that holds values."""
        return tile_side(self.value_dim)

    @property
    def loads_more_of_a_key(self) -> bool:
        """Whether a score needs more than the main part of its key: the rest, or a scale."""
        return self.is_latent or self.key_scale is not None

    @property
    def table_column_bits(self) -> int:
        """How many low bits of an entry's index give its column.

        A program holds a small table's gradient as a matrix that is roughly square.
        """
        return max((self.table_size - 1).bit_length() // 2, 4)

    @property
    def table_columns(self) -> int:
        """How many columns the matrix for a small table's gradient has."""
        return 1 << self.table_column_bits

    @property
    def table_rows(self) -> int:
        """How many rows the matrix for a small table's gradient has."""
        return tile_side(ceil_div(self.table_size, self.table_columns))

    @property
    def pages_per_row(self) -> int:
        """How many entries each row of the page table has, or 0 if there are no pages."""
        return self.kv_len // self.page_size if self.page_size else 0

    @property
    def dense_words(self) -> int:
        """How many 32-bit words a query has in the dense mask, which has a bit for each key."""
        return ceil_div(self.kv_len, 32)

    @property
    def dropout_threshold(self) -> int:
        """The number below which a random 32-bit word drops its probability."""
        return int(self.dropout_rate * 2**32)

    @property
    def gain(self) -> float:
        """The positive factor that turns a *score* into a logit.

        Programs hold scores, and so apply the scale or the cap in the product that `exp2` needs
        anyway. A score is the tanh under a cap, and otherwise, if it can be, the bare query·key.
        """
        if self.logit_cap:
            return self.logit_cap
        is_only_scaled = not self.bias_batch and self.score_function is None
        if is_only_scaled and self.scale >= 2**-20:
            return self.scale
        return 1.0

    @property
    def weightless_gap(self) -> float:
        """How far a score must lie below another to have no weight beside it: a power of two."""
        exponent = math.ceil(math.log2(256 / self.gain))  # exp(-256) is 0 in float32
        return 2.0 ** max(min(exponent, 100), -100)


def tile_side(size: int) -> int:
    """Returns the smallest side of a tile that holds `size` entries.

    Triton's tiles have sides that are powers of two, and its matrix products need at least 16.
    """
    return max(16, next_power_of_two(size))


def next_power_of_two(number: int) -> int:
    """Rounds a positive number up to a power of two."""
    return 1 << (number - 1).bit_length()


def ceil_div(dividend: int, divisor: int) -> int:
    """Divides, and rounds up."""
    return -(-dividend // divisor)
