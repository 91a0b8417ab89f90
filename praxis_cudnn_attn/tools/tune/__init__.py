"""The logic of `tune`. Only `capture`, which reads an experiment, needs Pax.

calls     the attention calls to tune, and those of a benchmark's workload
capture   finds an experiment's calls, with the masks of its own batches
tuner     decides which backend or tiling to try next
trials    checks one of those against float32, and times it
findings  what has been learnt so far
output    the tuning file and the recommendation
"""
