"""Chips that are not here: their data, compile-only devices, and an emulator for each kernel.

They replace functions of the libraries under the backends, so no backend knows whether its chip
is real.
"""
