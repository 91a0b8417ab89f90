"""The package's own GPU kernel.

`backend` says what it takes, `kernel` launches it, and `tiles` holds its sizes. `passes` and
`sweep` are the Triton source. Only they import Triton, which may not be installed.
"""
