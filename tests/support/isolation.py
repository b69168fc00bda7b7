"""Runs a test's body in a process of its own, since a process loads one driver and keeps its kernels for ever."""

import ctypes
import ctypes.util
import functools
import logging
import multiprocessing
import os
import subprocess
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from pathlib import Path
from unittest.mock import patch

SIMULATOR = Path(__file__).parents[1] / "ptxsim" / "run"
HAS_DRIVER = ctypes.util.find_library("cuda") is not None

# Children are forked from a server that has imported these, which saves each of them seconds.
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["torch", "xqa", "pytest"])


@functools.cache
def simulated(*options):
    """The environment that `tests/ptxsim/run OPTIONS` gives a command."""
    listing = subprocess.run([SIMULATOR, *options, "env", "-0"], check=True, stdout=subprocess.PIPE, text=True).stdout
    variables = dict(line.split("=", 1) for line in listing.split("\0") if line)
    return {name: value for name, value in variables.items() if name.startswith("PTXSIM") or name == "LD_LIBRARY_PATH"}


def _enter(environment, body, arguments):
    os.environ.clear()
    os.environ.update(environment)
    if "PTXSIM_ARCH" in environment:
        # The loader read its path long ago, but it answers a later dlopen with a loaded library of that name.
        ctypes.CDLL(os.path.join(environment["LD_LIBRARY_PATH"].split(":")[0], "libcuda.so.1"))
    return body(*arguments)


def run_in_processes(count, body, *arguments, env=None):
    """The results of `count` processes that run at once. A value of None in `env` unsets the variable."""
    environment = {name: str(value) for name, value in {**os.environ, **(env or {})}.items() if value is not None}
    # The server's torch may have opened a real driver, which the simulator could then no longer stand in for.
    afresh = HAS_DRIVER and "PTXSIM_ARCH" in environment
    pools = [ProcessPoolExecutor(1, multiprocessing.get_context("spawn") if afresh else _context) for _ in range(count)]
    try:
        with patch.dict(os.environ, environment, clear=True) if afresh else nullcontext():
            jobs = [pool.submit(_enter, environment, body, arguments) for pool in pools]
        return [job.result() for job in jobs]
    finally:
        for pool in pools:
            pool.shutdown()


def run_isolated(body, *arguments, env=None):
    return run_in_processes(1, body, *arguments, env=env)[0]


class Log(logging.Handler):
    """What xqa logs from now on."""

    def __init__(self):
        super().__init__()
        self.compilations, self.warnings = [], []
        logging.getLogger("xqa").addHandler(self)
        logging.getLogger("xqa").setLevel(logging.INFO)

    def emit(self, record):
        (self.warnings if record.levelno >= logging.WARNING else self.compilations).append(record.getMessage())
