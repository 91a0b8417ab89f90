"""The package's own GPU kernel: flash attention, written in Triton.

These modules are ordinary Python and JAX:

    backend     says which calls the kernel takes, and which programs each pass launches
    call        lays out the arrays of those programs
    spec        holds the constants for which a program is compiled
    schedule    finds the tiles that a program must visit
    launch      starts a program, through jax-triton
    scalars     rewrites a user's mask or score function to work on single numbers
    translate   turns the result into Triton source

These hold the Triton source, and each uses only those below it. They alone have an `import triton`,
and they are loaded on first use, since Triton may not be installed:

    written     the functions whose source depends on the call
    passes      the forward pass, and a program for each gradient
    sweep       the loops over tiles
    logits      the scores, the mask and the dropout of one tile
    addressing  where the arrays lie, and how a tile is loaded and stored
    operations  elementwise operations

A program holds one tile of its *own* side, which is the queries or the keys, and *sweeps* over the
tiles of the *other* side. The forward pass and each gradient are separate programs. They use no
atomic operation, except as below, so results repeat exactly. That costs the backward pass seven
matrix products, where cuDNN has five.

Query heads that share a key head are *stacked* into one list of queries. A tile of 128 then holds
32 positions of 4 heads, loads their keys once, and wastes fewer logits at the ends of documents.
Where few key heads would leave multiprocessors idle, several programs *split* one sweep for the
keys' gradients, and XLA adds up their shares.

In a score function, each lookup's gradient has a program of its own, which costs two more matrix
products, and which XLA drops if nothing needs it. A term that belongs to the query or to the key
gets the sums of a tile's rows or columns. A table that is looked up by both, as by distance, is
summed along a tile's diagonals: within each program if it has up to 1,024 entries, and otherwise
with atomics. A table that differs by query, or has several axes and far more entries than a row,
takes an atomic for each logit. All these programs wait for `exact_delta`, which costs two matrix
products too, unless the function only adds a `DistanceBias`'s table.
"""
