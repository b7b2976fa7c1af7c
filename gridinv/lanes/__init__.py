"""Runs a torch function of one sample on many samples, in the CPU's vector lanes.

The estimator's matrices are small, so torch spends most of its time on moving short rows through
memory and on the calls themselves. Here a function is traced once, with symbols for its inputs,
into a tape of instructions on registers. A register holds one number for each of a few dozen
samples. Slicing, joining and transposing only rename registers, and all of them stay in the cache.

    symbols, operations   the stand-ins for tensors, and the torch functions that they know
    tape, weights         the instructions, and the constant matrices packed for them
    machine               the loop that runs a tape, compiled by LLVM
    program               traces a function, and runs its tape on all cores
    runner                runs a function this way where it can, and in torch where it cannot
"""
