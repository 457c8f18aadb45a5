"""Running a module of the test suite under torchrun, on loopback."""

import os
import socket
import subprocess
import sys
from pathlib import Path


def torchrun(ranks, module, *arguments, timeout=240, **environment):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    launcher = [
        "torch.distributed.run",
        f"--nproc-per-node={ranks}",
        "--master-addr=127.0.0.1",
        f"--master-port={port}",
    ]
    return subprocess.run(
        [sys.executable, "-m", *launcher, "-m", module, *map(str, arguments)],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"GLOO_SOCKET_IFNAME": socket.if_indextoname(1), **environment},
        capture_output=True,
        text=True,
        timeout=timeout,
    )
