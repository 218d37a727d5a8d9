"""Two processes, and a run that is killed."""

import json
import os
import signal
import socket
import subprocess
import sys

import pytest
from safetensors.torch import load_file
from torch.testing import assert_close

from modeling_brillm_cs.cli import main

from .conftest import QUICK

LAUNCHERS = {
    "torchrun": "torch.distributed.run --nproc_per_node=2 --master_addr=127.0.0.1 --master_port={port}",
    "accelerate": "accelerate.commands.launch --multi_gpu --num_processes=2 --main_process_ip=127.0.0.1 "
    "--main_process_port={port}",
}
KILLED_WHILE_SAVING = """
import os, signal, sys, torch
from modeling_brillm_cs.cli import main

save = torch.save

def save_half_and_die(value, path):
    save(value, path)
    if "checkpoint-40" in str(path):
        os.truncate(path, 100)
        os.kill(os.getpid(), signal.SIGKILL)

torch.save = save_half_and_die
main(sys.argv[1:])
"""


def weights(folder):
    return load_file(folder / "model.safetensors")


@pytest.mark.parametrize("launcher, batch", [("torchrun", 200), ("accelerate", 250)])
def test_two_processes_equal_one_with_twice_the_batch(launcher, batch, corpus, tmp_path):
    """The run passes an epoch's last, short batch: the second process gets part of it at 200, and none at 250."""
    flags = ["train", f"--data={corpus}", "--max_steps=6", "--adam_epsilon=1e-4", "--no_heavy_hitters", *QUICK]
    main([*flags, f"--output_dir={tmp_path}/one", f"--per_device_train_batch_size={2 * batch}"])
    tokens = json.loads((tmp_path / "one" / "config.json").read_text())["run"]["data"]["tokens"]
    assert (tokens // 8 % (2 * batch) > batch) == (launcher == "torchrun")
    with socket.create_server(("127.0.0.1", 0)) as free:
        launch = LAUNCHERS[launcher].format(port=free.getsockname()[1]).split()
    command = [sys.executable, "-m", *launch, "-m", "modeling_brillm_cs.cli", *flags]
    command += [f"--output_dir={tmp_path}/two", f"--per_device_train_batch_size={batch}"]
    done = subprocess.run(
        command, env={**os.environ, "GLOO_SOCKET_IFNAME": "lo"}, capture_output=True, text=True, timeout=600
    )
    assert done.returncode == 0, done.stderr
    assert (tmp_path / "two" / "checkpoint-6" / "rng_state_1.pth").exists()
    assert weights(tmp_path / "one")["network.edges.weight"].abs().max() > 0.01
    assert_close(weights(tmp_path / "two"), weights(tmp_path / "one"), atol=2e-5, rtol=1e-4)


def test_a_run_killed_while_saving_resumes_to_the_same_weights(corpus, tmp_path):
    flags = ["train", f"--data={corpus}", "--max_steps=70", "--save_steps=20", "--save_total_limit=1", *QUICK]
    main([*flags, f"--output_dir={tmp_path}/whole"])
    flags.append(f"--output_dir={tmp_path}/killed")
    killed = subprocess.run([sys.executable, "-c", KILLED_WHILE_SAVING, *flags], capture_output=True, timeout=600)
    assert killed.returncode == -signal.SIGKILL
    left = sorted(path.name for path in (tmp_path / "killed").iterdir())
    assert left == [".gitignore", "checkpoint-20", "checkpoint-40"]
    main([*flags, "--resume"])
    assert_close(weights(tmp_path / "killed"), weights(tmp_path / "whole"), atol=0, rtol=0)
