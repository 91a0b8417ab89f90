"""Traces a user's mask or score function, so that a kernel can run it.

pairwise   Splits the function into terms that XLA computes, and the rest. Start here.
retrace    Repeats the function's traced operations, on any mesh.
guard      Keeps NaN on hidden logits out of the gradients.
overrun    Finds a lookup past the end of an array.
"""
