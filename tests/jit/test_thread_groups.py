"""The GPU's interpreter, with the CPU's threads for its workers: so it is tested without a GPU."""

import ctypes
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.testing import assert_close

pytest.importorskip("llvmlite")

from llvmlite import binding, ir

from gridinv.jit import cache, cpu, cuda, runner
from gridinv.jit.interpreter import ARGUMENTS, WORD
from tests.estimator.trials import trial, with_gaps

LANES, THREADS, GROUPS = 8, 8, 2


class Turns:
    """A barrier at which the threads run one by one, so that a missing wait shows for certain."""

    def __init__(self, order):
        self.gates = {k: threading.Semaphore(k == order[0]) for k in order}
        self.next = dict(zip(order, order[1:] + order[:1], strict=True))

    def enter(self, thread):
        assert self.gates[thread].acquire(timeout=60)

    def leave(self, thread):
        self.gates[self.next[thread]].release()


class Pretend(cpu.Processor):
    layout = cuda.Processor.layout

    def __init__(self, order):
        self.order, self.own = order, threading.local()
        calls = {
            "llvm.nvvm.read.ptx.sreg.ctaid.x": lambda: self.own.group,
            "llvm.nvvm.read.ptx.sreg.tid.x": lambda: self.own.thread,
            "llvm.nvvm.barrier.sync": self.barrier,
        }
        self.calls = {name: ctypes.CFUNCTYPE(ctypes.c_int)(call) for name, call in calls.items()}
        calls = self.calls

        class Interpreter(cuda._Interpreter):
            def call(self, name, result, *values):
                if name not in calls:
                    return super().call(name, result, *values)
                address = ir.IntType(64)(ctypes.cast(calls[name], ctypes.c_void_p).value)
                return self.b.call(
                    self.b.inttoptr(address, ir.FunctionType(WORD, []).as_pointer()), []
                )

        text = Interpreter().text().replace("ptx_kernel", "")
        target = binding.Target.from_triple(binding.get_process_triple()).create_target_machine()
        self.engine = binding.create_mcjit_compiler(binding.parse_assembly(text), target)
        signature = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * ARGUMENTS)
        self.kernel = signature(self.engine.get_function_address("run"))

    def barrier(self):
        self.own.turns.leave(self.own.thread)
        self.own.turns.enter(self.own.thread)
        return 0

    def run(self, programs, registers, work, tasks, tables):
        scratch = torch.full((GROUPS, registers * LANES), torch.nan)

        def work(group, thread, turns):
            vars(self.own).update(group=group, thread=thread, turns=turns)
            turns.enter(thread)
            launch = (
                *tasks.arguments(programs),
                scratch.data_ptr(),
                4 * scratch.shape[1],
                0,
                GROUPS,
            )
            self.kernel(*launch, *tables)
            turns.leave(thread)

        for group in range(GROUPS):
            turns = Turns(self.order[:: 1 if group else -1])
            with ThreadPoolExecutor(THREADS) as pool:
                list(pool.map(work, [group] * THREADS, range(THREADS), [turns] * THREADS))


def test_a_group_of_workers_gives_what_one_worker_gives(toy_model, monkeypatch):
    readings = with_gaps(trial(toy_model, "all", 30).readings, 0.03)
    readings.iloc[4, 3] += 0.05
    x = torch.tensor(readings.values, dtype=torch.float32)
    expected = toy_model.module()(x)
    monkeypatch.setattr(cuda, "_LANES", LANES)
    monkeypatch.setattr(cuda, "_THREADS", THREADS)
    monkeypatch.setattr(runner, "_SHORT_BATCH", 0)
    pretend = Pretend(list(range(THREADS)))
    monkeypatch.setattr(cache, "processor", lambda _: pretend)
    module = toy_model.module()
    found = module(x)
    assert module._engine.ciirl.runner.notes == []
    assert found.status_code.equal(expected.status_code) and found.status_code[4] == 2
    assert_close(found.vm_pu, expected.vm_pu, atol=1e-5, rtol=0)
    assert_close(found.vm_std_pu, expected.vm_std_pu, atol=0, rtol=0.01)
