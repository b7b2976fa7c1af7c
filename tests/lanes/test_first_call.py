import subprocess
import sys

SCRIPT = """
import gc
import numpy as np, torch
from gridinv.lanes.program import Compiled

torch.set_num_threads(4)
x, out, rows = torch.rand(40_000, 200), torch.empty(40_000, 200), np.arange(40_000)
run = Compiled(lambda x: x * x, [200])
for _ in range(3):
    run([(x, rows), (out, rows)])
    gc.collect()
assert torch.equal(out, x * x)
"""


def test_the_first_call_of_a_process_may_use_several_threads():
    assert subprocess.run([sys.executable, "-c", SCRIPT], check=False).returncode == 0
