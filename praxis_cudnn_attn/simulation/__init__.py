"""Chips that are not here: their data, compile-only devices, and an emulator for each kernel.

All of it is put in from outside. No backend knows whether its chip is real.
"""
