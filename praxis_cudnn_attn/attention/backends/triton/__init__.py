"""The package's own GPU kernel.

`backend` says what it takes. `kernel` lays out its arrays, `schedule` finds the tiles to visit, and
`launch` starts a program. The Triton source is in `passes`, `sweep`, `logits` and `memory`, from
the top down. Only those four import Triton, which may not be installed.
"""
