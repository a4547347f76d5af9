"""Programs in processes of their own. Most are forks of one that has imported the libraries, which takes seconds."""

import gc
import multiprocessing
import os
import runpy
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

import benchmarks.harness  # noqa: F401  (it names modules for the same server, and must do so first)

ROOT = Path(__file__).parents[1]
FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(
    [
        *("benchmarks.harness", "tests.support", "tests.processes", "torch._dynamo"),
        *("examples.train", "examples.digits", "examples.language", "transformers.models.gpt2.modeling_gpt2"),
    ]
)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return str(probe.getsockname()[1])


def environment():
    """For ranks on loopback, with one thread each."""
    return {
        **os.environ,
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": free_port(),
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "OMP_NUM_THREADS": "1",
        "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])),
    }


def launch(program, *arguments, folder=ROOT, seconds=240):
    """Run a module by its name, or a script by its path. Returns the exit code and all that it wrote."""
    with tempfile.NamedTemporaryFile() as log:
        process = FORKS.Process(target=_run, args=(program, arguments, folder, environment(), log.name))
        process.start()
        try:
            process.join(seconds)
        finally:  # an interrupt does not reach its session
            if hangs := process.is_alive():
                os.killpg(process.pid, signal.SIGKILL)  # with the other ranks
        if hangs:
            pytest.fail(f"{program} hangs")
        return process.exitcode, log.read().decode(errors="replace")


def _run(program, arguments, folder, variables, log):
    import torch

    os.setsid()
    os.chdir(folder)
    os.environ.update(variables)
    with open(log, "ab") as file:
        os.dup2(file.fileno(), 1), os.dup2(file.fileno(), 2)
    gc.freeze()
    torch.set_num_threads(1)
    sys.argv[1:] = map(str, arguments)
    if isinstance(program, Path):
        runpy.run_path(str(program), run_name="__main__")
    else:
        runpy.run_module(program, run_name="__main__", alter_sys=True)


def torchrun(module, *arguments, seconds=240):
    """The same for a module on two nodes of one rank each, with both their exit codes."""
    node = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=1"]
    node += ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    commands = [[*node, f"--node-rank={rank}", "-m", module, *map(str, arguments)] for rank in range(2)]
    options = {"env": environment(), "cwd": ROOT, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    started = [subprocess.Popen(command, start_new_session=True, **options) for command in commands]
    try:
        text = "".join(process.communicate(timeout=seconds)[0] for process in started)
    except subprocess.TimeoutExpired:
        for process in started:
            os.killpg(process.pid, signal.SIGKILL)
        pytest.fail("the ranks hang")
    return [process.returncode for process in started], text
