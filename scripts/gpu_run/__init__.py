"""All that a GPU is needed for, under one deadline: `python -m scripts.gpu_run`.

    kernels   runs the self-check on each kernel, with longer rows than in a job
    timings   checks and times the peers of each goal for speed; all else is suspended meanwhile
    tuning    runs `tune` on a few workloads
    tests     runs the cases in which every two features meet, and leaves their record

Time that a stage does not use goes to the later ones. If a host limits the time of a command, give
each stage its own. A kernel that crashes, or is silent for `--patience` seconds, loses only its own
row. The exit status is 1 if a row failed or was not reached, but not for a missed goal.

The archive is valid whenever the run is killed, and the last lines of the output sum it up:

    results.json     the card, the versions, each stage's rows, and the goals
    printed.txt      all that was printed
    STAGE/TASK.log   the end of each process's output
    tuning/*.json    what `tune` wrote
    tests/*.json     the record of the tests, which belongs in docs/hardware/

Before you compare two hosts, read which of cuDNN's calls each timing made, since an old cuDNN
cannot pack. `--cudnn=91900` makes a rehearsal choose as on cuDNN 9.19.

To check another kernel, add to `cases.CASES`; to time another workload, to `scripts.goals.GOALS`;
and for another kind of work, to `stages.STAGES`.

The supervisor (`__main__`, `stages`, `processes`, `archive`) never imports JAX, so nothing that a
kernel does can end it. The card is used only by workers (`describe_card`, `check_kernel`,
`time_workload`), which report to it through `messages`.
"""
