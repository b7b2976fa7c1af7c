"""A tracing compiler that runs a torch function of one row on many rows, on a CPU or a GPU.

The estimator's matrices are small, so torch spends most of its time on moving short rows through
memory and on the calls themselves. Here a function is traced once, with symbols for its inputs,
into a program of instructions on registers. A register holds one number for each of a few dozen
samples. Slicing, joining and transposing only rename registers, and most of them stay in the cache.

Other code imports from this module alone, which needs no llvmlite. Behind it:

    runner, tasks         runs each row's function: compiled where it can be, and else in torch
    cache, check          the programs of a family of functions, each compared once with torch
    tracing, operations   the stand-ins for tensors, and the torch operations that they support
    program, weights      the recorded steps, and the constant matrices packed for them
    interpreter           the loop that runs programs, in LLVM IR
    cpu, cuda             that loop compiled and launched on each kind of processor
"""

from gridinv.jit.runner import Family, Runner, in_torch, new_table, streaming
from gridinv.jit.tasks import Rows

__all__ = ["Family", "Rows", "Runner", "in_torch", "new_table", "streaming"]
