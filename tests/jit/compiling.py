"""Running a function's program, with no check and no fallback to hide a fault."""

import os

import torch

from gridinv.jit import cpu
from gridinv.jit.cache import ProgramCache
from gridinv.jit.tasks import Tasks
from gridinv.jit.tracing import trace

DEVICE = "cuda" if os.environ.get("GRIDINV_TEST_DEVICE") == "cuda" else "cpu"
LAYOUT = cpu.Processor.layout


def random(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def flat(x):
    return x.reshape(len(x), -1)


def compiled(function, *tables):
    widths, count = [table.shape[1] for table in tables], len(tables[0])
    width = trace(function, widths, LAYOUT).width
    out = torch.full((count, width), 12345.0, device=DEVICE)
    programs = ProgramCache(1, [*widths, width], out.device)
    assert programs.add(0, function)
    rows = [(table.to(DEVICE), None) for table in (*tables, out)]
    programs.run(Tasks(None, count, 1, count == 1), rows)
    return out.cpu()
