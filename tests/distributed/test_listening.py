"""Ranks that torchrun starts on one machine cannot be reached from another."""

import json
import os
import subprocess
import sys

import pytest

# The first rank notes where torchrun and each rank listen.
SCRIPT = """
import json, pathlib, sys, psutil, microengine

def listening(process):
    return sorted({each.laddr.ip for each in process.net_connections() if each.status == "LISTEN"})

with microengine.Engine(sys.argv[1], tensor_parallel_size=2) as engine:
    assert engine.generate("a")[0].outputs[0].token_ids
    torchrun = psutil.Process().parent()
    seen = {"torchrun": listening(torchrun), "ranks": list(map(listening, torchrun.children()))}
    pathlib.Path("seen.json").write_text(json.dumps(seen))
"""
IN_A_FILE = ["--rdzv-backend=c10d", "--rdzv-conf=store_type=file", "--rdzv-endpoint=rendezvous"]


@pytest.mark.slow
@pytest.mark.parametrize("store_owner", ["torchrun", "the first rank"])
def test_ranks_listen_on_loopback_alone(tiny, tmp_path, store_owner):
    (tmp_path / "script.py").write_text(SCRIPT)
    is_ours = store_owner == "the first rank"
    rendezvous = IN_A_FILE if is_ours else ["--standalone"]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    subprocess.run(
        [*torchrun, *rendezvous, "--local-addr=127.0.0.1", "script.py", tiny()],
        cwd=tmp_path,
        env=os.environ | {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": str(int(is_ours))},
        check=True,
        timeout=300,
    )
    seen = json.loads((tmp_path / "seen.json").read_text())
    assert seen["ranks"] == [["127.0.0.1"]] * 2
    assert bool(seen["torchrun"]) != is_ours
