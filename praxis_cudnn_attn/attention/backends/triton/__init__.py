"""The package's own GPU kernel.

`backend` says what it takes, and which programs a pass needs. `call` lays out their arrays,
`schedule` finds the tiles to visit, and `launch` starts a program. `scalars` and `translate` turn a
pairwise function into source.

The Triton source is in `written`, `passes`, `sweep`, `logits`, `addressing` and `operations`, from
the top down. Only those import Triton, which may not be installed.

Query heads that share a key head are *stacked* into one list of queries. A tile of 128 then holds
32 positions of 4 heads, loads their keys once, and wastes fewer logits at the ends of documents.
Where few key heads would leave multiprocessors idle, several programs *split* one sweep for the
keys' gradients, and XLA adds up their shares.

The forward pass and each gradient are separate programs over one sweep. They use no atomic, so
results repeat exactly. That costs the backward pass seven matrix products, where cuDNN has five.

In a score function, each lookup's gradient has a program of its own, which costs two more matrix
products, and which XLA drops if nothing needs it. A term that belongs to the query or to the key
gets the sums of a tile's rows or columns. A table that is looked up by both, as by distance, is
summed along a tile's diagonals: within each program if it has up to 1,024 entries, and otherwise
with atomics. A table that differs by query, or has several axes and far more entries than a row,
takes an atomic for each logit.
"""
