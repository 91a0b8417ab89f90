"""All that a GPU is needed for, under one deadline: `python -m scripts.gpu_run`.

The supervisor (`__main__`, `stages`, `processes`, `archive`) never imports JAX, so nothing that a
kernel does can end it. The card is used only by workers (`describe_card`, `check_kernel`,
`time_workload`), which report to it through `messages`.
"""
