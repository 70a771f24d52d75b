"""Starts a script as several ranks on loopback, with the variables that torchrun would set."""

import contextlib
import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import sparsify


def run_ranks(count, *command):
    """What each rank printed."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    shared = {
        **os.environ,
        **dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(count)),
        **dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), socket.if_indextoname(1)),
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "OMP_NUM_THREADS": "1",
        "PYTHONPATH": str(Path(sparsify.__file__).parents[1]),
    }
    with contextlib.ExitStack() as stack:
        ranks = []
        for rank in range(count):
            output = stack.enter_context(tempfile.TemporaryFile("w+"))
            environment = {**shared, "RANK": str(rank), "LOCAL_RANK": str(rank)}
            process = subprocess.Popen([sys.executable, *command], env=environment, stdout=output)
            stack.enter_context(process)
            stack.callback(process.kill)
            ranks.append((process, output))
        assert [process.wait(timeout=300) for process, _ in ranks] == [0] * count
        return [output.read() for _, output in ranks if output.seek(0) == 0]
