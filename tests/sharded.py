"""Runs a function of a test module on several gloo ranks. `python sharded.py FILE NAME RANK SIZE STORE ARGUMENT...`"""

import os
import runpy
import subprocess
import sys
import tempfile
import time
from pathlib import Path


def on_ranks(work, size, *arguments):
    """Run `work(*arguments)` on `size` ranks. If one fails, kill the others, which would wait for it."""
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    with tempfile.TemporaryDirectory() as folder, open(Path(folder, "log"), "w+") as log:
        ranks = []
        for rank in range(size):
            argv = [sys.executable, __file__, work.__code__.co_filename, work.__name__, rank, size, folder, *arguments]
            ranks.append(subprocess.Popen(list(map(str, argv)), env=env, stdout=log, stderr=log))
        try:
            while None in (codes := [rank.poll() for rank in ranks]) and not any(codes):
                time.sleep(0.1)
        finally:
            for rank in ranks:
                rank.kill()
                rank.wait()
        log.seek(0)
        assert codes == [0] * size, log.read()[-8000:]


if __name__ == "__main__":
    import torch.distributed as dist

    file, name, rank, size, folder, *arguments = sys.argv[1:]
    sys.path.append(str(Path(file).parent))
    dist.init_process_group("gloo", f"file://{folder}/store", rank=int(rank), world_size=int(size))
    runpy.run_path(file)[name](*arguments)
    dist.barrier()
    dist.destroy_process_group()
