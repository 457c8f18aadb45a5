"""Launches in several threads at once, and in a child that is forked while one runs."""

import os
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest

from ranvier import sim

SOURCE = """
import nki
import nki.isa as nisa
from nki import language as nl

@nki.jit
def add_version(x, pause):
    result, tile = nl.ndarray(x.shape, x.dtype, nl.shared_hbm), nl.load(x)
    pause()
    for _ in range(1100):
        nisa.tensor_scalar(tile, tile, nl.add, nisa.get_nc_version().value)
    nisa.dma_copy(result, tile)
    return result
"""


def no_pause():
    pass


def run(kernel, target, value, pause_tracing=no_pause, pause_running=no_pause):
    @contextmanager
    def progress(name, instructions):
        yield lambda done: pause_running()

    with sim.configured(target, progress=progress):
        return kernel(np.full((2, 2), value, np.float32), pause_tracing)[0, 0]


def test_a_loaded_module_gets_the_simulator_whatever_else_is_installed(monkeypatch):
    monkeypatch.setitem(sys.modules, "nki", None)
    assert run(sim.load_module(SOURCE).add_version, "trn1", 1) == 2201
    assert sys.modules["nki"] is None


@pytest.mark.parametrize("targets", [("trn1", "trn2"), ("trn2", "trn2")])
def test_two_threads_are_inside_one_kernel_at_once(targets):
    kernel, barrier = sim.load_module(SOURCE).add_version, threading.Barrier(2, timeout=20)

    def meet():
        barrier.wait()

    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(lambda target, value: run(kernel, target, value, meet, meet), targets, (1, 2)))
    assert results == [2201 if targets[0] == "trn1" else 3301, 3302]


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_child_forked_during_a_launch_runs_the_same_kernel():
    kernel, inside, forked = sim.load_module(SOURCE).add_version, threading.Event(), threading.Event()
    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(run, kernel, "trn2", 1, no_pause, lambda: (inside.set(), forked.wait(20)))
        assert inside.wait(20)
        if not (child := os.fork()):
            signal.alarm(20)
            try:
                with sim.simulating():
                    os._exit(int(run(kernel, "trn2", 2) != 3302))
            finally:
                os._exit(2)
        forked.set()
    assert (os.waitpid(child, 0)[1], first.result()) == (0, 3301)
