"""The backends' names. Options and tuning files are checked against them, with no kernel loaded."""

# The module in `backends/` that holds each one's `BACKEND`. `auto` tries them in this order.
MODULES = {
    "cudnn": "cudnn.backend",
    "triton": "triton.backend",
    "splash": "splash",
    "blockwise": "blockwise",
    "stock": "stock",
}
NAMES = tuple(MODULES)

# Users may have stored these names. Each has the backends that now take its calls.
REMOVED = {"mosaic": ("cudnn", "triton")}
