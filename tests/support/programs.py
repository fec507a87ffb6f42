"""Runs scripts in processes of their own, forked from one that has paid for the imports."""

import multiprocessing
import os
import runpy
import sys

_forks = multiprocessing.get_context("forkserver")
_forks.set_forkserver_preload(["repertory.extensions", "repertory.extensions.testing"])


def run_program(path):
    """Its exit status, or None if it hangs. It runs in its folder, and what it prints is kept beside it."""
    process = _forks.Process(target=_as_main, args=(path,))
    process.start()
    process.join(120)
    status = process.exitcode
    process.kill()
    return status


def _as_main(path):
    os.chdir(path.parent)
    with path.with_suffix(".out").open("w") as printed:
        os.dup2(printed.fileno(), 1)
        os.dup2(printed.fileno(), 2)
    sys.argv, sys.path[0] = [path.name], str(path.parent)
    runpy.run_path(path.name, run_name="__main__")
