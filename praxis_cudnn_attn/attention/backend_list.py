"""The names of the backends, in the order in which `auto` tries them.

The list is apart from `backends/`, so that options and tuning files can be checked against it
without loading a kernel.
"""

# For each backend, the module in `backends/` that defines its `BACKEND`.
MODULES = {
    "cudnn": "cudnn.backend",
    "triton": "triton.backend",
    "splash": "splash",
    "blockwise": "blockwise",
    "stock": "stock",
}
NAMES = tuple(MODULES)

# Backends that no longer exist, and those that now take their calls. Saved files may name them.
REMOVED = {"mosaic": ("cudnn", "triton")}
