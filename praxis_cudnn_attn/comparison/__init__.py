"""The parity checks: of a fused model with stock, and of a plain call with the reference."""
