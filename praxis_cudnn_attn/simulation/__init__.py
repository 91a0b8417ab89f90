"""Stands in for a GPU or TPU that is not here, so that a CPU can compile or emulate its kernels.

    chips.py         Each chip's data sheet.
    targets.py       Makes a `Target` for an absent chip. Start reading here.
    compile_only.py  Devices that compile the chip's real program, and cannot run it.
    cudnn.py         Emulates the cuDNN calls that JAX makes.
    cudnn_graph.py   Emulates those that our own handler makes.
    triton.py        Runs Triton programs in Triton's interpreter.
    ffi.py           Lets a compiled program call those last two emulators.

A simulation replaces functions of the libraries under the backends, so that the backends' own code
runs as it would on a real chip.
"""
