"""The one comparison of a fused model with stock, for `verify` and `assert_matches_stock`."""

from praxis_cudnn_attn import make_pax_importable

make_pax_importable()
