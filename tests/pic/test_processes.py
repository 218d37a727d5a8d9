"""Several processes, kills and resumption, through the real command."""

import os
import socket
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file

from pic_compressor_cli.__main__ import main

from . import tiny

KILL_WHILE_SAVING = """
import os, signal, sys, torch
from pic_compressor_cli.__main__ import main
save = torch.save
def torn(value, path, **options):
    save(value, path, **options)
    if "checkpoint-4" in str(path):
        os.truncate(path, 100)
        os.kill(os.getpid(), signal.SIGKILL)
torch.save = torn
main(sys.argv[1:])
"""
LAUNCHERS = {
    "torchrun": "torch.distributed.run --nproc_per_node 2 --master_addr 127.0.0.1 --master_port {}",
    "accelerate": "accelerate.commands.launch --multi_gpu --num_processes 2 --main_process_port {}",
}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@pytest.fixture
def train(base, tmp_path):
    (tmp_path / "book.txt").write_text(tiny.text(2000))
    flags = "--segment_size 24 --max_steps 6 --save_steps 2 --eval_size 0 --optim sgd --learning_rate 0.02"
    return lambda name: [
        *f"train {flags}".split(),
        *("--base", base, "--data", str(tmp_path / "book.txt"), "--output_dir", str(tmp_path / name)),
    ]


def weights(folder):
    return {name: tensor.float() for name, tensor in load_file(folder / "model.safetensors").items()}


@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_two_processes_equal_one_with_twice_the_batch(train, tmp_path, launcher):
    command = [sys.executable, "-m", *LAUNCHERS[launcher].format(free_port()).split()]
    command += ["-m", "pic_compressor_cli", *train("two")]
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    assert main([*train("one"), "--per_device_train_batch_size", "4"]) == 0
    one = weights(tmp_path / "one")
    assert one["compressor.selector.scale"].abs().max() > 1e-3
    torch.testing.assert_close(weights(tmp_path / "two"), one, atol=1e-5, rtol=1e-3)


def test_a_run_killed_while_saving_resumes_to_the_same_weights(train, tmp_path, capsys):
    adam = ["--optim", "adamw_torch", "--learning_rate", "1e-3"]
    assert subprocess.run([sys.executable, "-c", KILL_WHILE_SAVING, *train("killed"), *adam]).returncode == -9
    assert (tmp_path / "killed" / "checkpoint-4" / "optimizer.pt").stat().st_size == 100
    assert main([*train("killed"), *adam]) == 1
    assert "Pass --resume" in capsys.readouterr().err
    assert main([*train("killed"), *adam, "--resume"]) == main([*train("unbroken"), *adam]) == 0
    torch.testing.assert_close(weights(tmp_path / "killed"), weights(tmp_path / "unbroken"), atol=1e-6, rtol=1e-5)
