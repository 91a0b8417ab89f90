"""The calls on which the GPU run checks the kernels. To check another, add a `Case` to `CASES`."""

import dataclasses
import itertools


@dataclasses.dataclass(frozen=True)
class Case:
    """Both passes of one call.

    Attributes:
      dtype: float32 is multiplied as TF32, which is a GPU's default.
      mask: "causal", "ids" for causal documents, "padded" for those with padding, "dense" for an
        array, "function" for a window and sinks, or "cache" for the last tokens of part-full rows.
      window: How many earlier keys a query sees, with one of the first three masks.
      bias: None, "square" for a T×S array, "by key", which becomes a score function, or "table"
        for a `DistanceBias`.
      page_size: If the keys and values are in pages, and so only the output is checked.
      queries: If there are fewer than keys, as in a step of decoding.
      length: Several tiles, with a document that is long enough to fill some of them.
      self_check: Whether the package's own check goes first, as it does in a job. It would
        have `auto` pass over a faulty kernel.
    """

    backend: str = "triton"
    dtype: str = "bfloat16"
    head_dim: int = 128
    mask: str = "ids"
    window: int | None = None
    bias: str | None = None
    page_size: int = 0
    queries: int | None = None
    dropout_rate: float = 0.0
    logit_cap: float | None = None
    batch: int = 2
    length: int = 1024
    heads: int = 4
    kv_heads: int = 4
    self_check: bool = False

    @property
    def q_len(self) -> int:
        """The queries in a row."""
        return self.queries or self.length

    def shrunk(self) -> "Case":
        """Returns the same kind of call, at a size that the emulator runs in seconds."""
        return dataclasses.replace(
            self,
            batch=1,
            length=self.length // 4,
            heads=2 + self.heads % 2,  # an odd number stays odd
            kv_heads=max(self.kv_heads // 2, 1),
        )


_JOB = Case("auto", mask="padded", logit_cap=2.0)  # a cap that is low enough to bend the logits
_FEATURES = {
    "ids": Case(),
    "dense": Case(mask="dense"),
    "bias": Case(bias="square"),
    "dropout": Case(dropout_rate=0.25),
}
_DTYPES = {"bf16": "bfloat16", "tf32": "float32"}

CASES = {
    # First, since they are what a Pax job runs, and compile the handler that later stages need.
    "auto-bf16-128-capped": _JOB,
    "auto-bf16-128-cappedwindow": dataclasses.replace(_JOB, window=100),
    "auto-bf16-128-cappedgrouped": dataclasses.replace(_JOB, kv_heads=2),
    "auto-bf16-128-cappedragged": dataclasses.replace(_JOB, length=1100),
    "auto-bf16-128-cappeddense": dataclasses.replace(_JOB, mask="dense"),
    "auto-bf16-64-capped": dataclasses.replace(_JOB, head_dim=64),
    "auto-bf16-256-capped": dataclasses.replace(_JOB, head_dim=256),
    "auto-fp16-128-capped": dataclasses.replace(_JOB, dtype="float16"),
    "auto-bf16-128-uncapped": dataclasses.replace(_JOB, logit_cap=None),
    "auto-bf16-128-window": dataclasses.replace(_JOB, logit_cap=None, window=100),
    "cudnn-bf16-128-cappedcausal": Case("cudnn", mask="causal", logit_cap=2.0),
    "cudnn-bf16-128-cappedids": Case("cudnn", logit_cap=2.0),
    **{
        f"triton-{short}-{head_dim}-{feature}": dataclasses.replace(
            _FEATURES[feature], dtype=_DTYPES[short], head_dim=head_dim
        )
        for feature, short, head_dim in itertools.product(_FEATURES, _DTYPES, (128, 64))
    },
    # An illegal access has been reported for heads this small:
    # https://github.com/triton-lang/triton/issues/10573
    "triton-bf16-32-ids": Case(head_dim=32),
    "triton-fp16-128-ids": Case(dtype="float16"),
    "triton-bf16-128-table": Case(bias="table"),
    "triton-bf16-128-groupof7": Case(heads=7, kv_heads=1),
    "triton-bf16-64-dropoutgroupedbias": Case(
        head_dim=64, bias="square", dropout_rate=0.25, kv_heads=2
    ),
    "triton-bf16-128-pages": Case(mask="cache", queries=17, page_size=16, kv_heads=1),
    "triton-bf16-128-causal": Case(mask="causal"),
    "triton-bf16-128-capped": Case(logit_cap=2.0),
    "triton-bf16-128-grouped": Case(kv_heads=2),
    "triton-bf16-128-multiquery": Case(kv_heads=1),
    "triton-bf16-128-ragged": Case(length=1100),
    "triton-bf16-256-ids": Case(head_dim=256),
    "triton-bf16-128-functions": Case(mask="function", bias="by key"),
    "triton-bf16-128-decode": Case(mask="cache", queries=1, length=4096, kv_heads=1),
    "triton-tf32-64-decode": Case(
        dtype="float32", head_dim=64, mask="cache", queries=8, length=4096
    ),
    "cudnn-bf16-128-causal": Case("cudnn", mask="causal"),
    "cudnn-bf16-128-ids": Case("cudnn"),
    "cudnn-bf16-64-ids": Case("cudnn", head_dim=64),
    "cudnn-bf16-128-dense": Case("cudnn", mask="dense"),
    "cudnn-bf16-128-bias": Case("cudnn", bias="square"),
    "triton-bf16-128-selfcheck": Case(self_check=True),
    "cudnn-bf16-128-selfcheck": Case("cudnn", logit_cap=2.0, self_check=True),
}
