"""Counts what the Triton kernel's machine code does for each logit. No GPU is needed."""
