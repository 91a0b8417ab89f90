"""Draws and measures the variants in docs/variants.md, from the code on that page."""
