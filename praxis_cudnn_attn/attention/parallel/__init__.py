"""Divides a call among the devices of a mesh, so that a backend sees only one device's share.

sharding_plan   Decides, while the call is traced, how its arrays are divided.
layout          `Layout`, which says which mesh axes divide the rows, the sequence and the heads.
cache_layout    Chooses the layout for a step of decoding, in which the cache must not move.
partitioning    Runs a pass on every device. Start with its `run_pass`.
by_compiler     Does so when only the compiler knows how the arrays are sharded.
vmap            Folds a caller's `vmap` into the batch.
per_device      Runs one device's share of a pass.
ring            Sends the keys from device to device, when the sequence stays sharded.
"""
