"""Runs in processes of their own, as a user starts them, so that each makes its own process groups."""

import json
import random
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests.support import oracle
from tests.support.cases import Cases, Result, make_row, write_rows
from tests.support.zoo import LISTED, tiny_model

STEPS, BATCH_SIZE, LAYERS = 8, 5, 2
# Plain SGD leaves the sum of the gradients in the adapter, so a wrong one shows in any dtype.
_SGD = {"optimizer": "sgd", "lr": 0.02, "max_grad_norm": 0.5, "weight_decay": 0.0}


def _rows():
    """Lengths on both sides of the kernels' blocks, with nested prefixes. An epoch's last step has one row."""
    numbers, stem = random.Random(0), make_row(140, 0, "stem")["input_ids"]
    shapes = [(numbers.choice([0, 30, 140]), numbers.randint(2, 110)) for _ in range(26)]
    return [make_row(shared + own, own - 1, index, stem[:shared]) for index, (shared, own) in enumerate(shapes)]


class Observed(Result):
    @property
    def observed(self):
        return json.loads((self.folder / "observed.json").read_text())

    def each_step(self, name):
        return [step[name] for step in self.observed["steps"][-STEPS:]]  # the self-check takes a step too


class DeviceCases(Cases):
    optimizer = _SGD

    def __init__(self, folder, device):
        super().__init__(folder, ranks=None)
        self.device, self.rows = device, _rows()
        write_rows(self.data, self.rows)

    def _model(self, family):
        wider = {"head_dim": 32} if family in LISTED else {}  # the GPU's kernels take no less than 16
        tiny_model(family, **wider).save_pretrained(self.folder / family)
        return self.folder / family

    def _expected(self, family):
        return oracle.train(self.model(family), self.adapter(family), self.rows, STEPS, BATCH_SIZE, **_SGD)

    def start(self, family, size, *overrides):
        folder = self.fresh_path()
        words = self.overrides(
            family,
            f"device={self.device}",
            f"output_dir={folder}",
            f"dataset.val_path={self.data}",
            f"train.max_steps={STEPS}",
            "train.micro_batch_tokens=400",
            "train.self_check=error",
            "eval.every_steps=3",
            "optimizer.name=sgd",
            *(f"optimizer.{key}={value}" for key, value in _SGD.items() if key != "optimizer"),
            *overrides,
        )
        launcher = ["-m", "torch.distributed.run", "--standalone", f"--nproc_per_node={size}"] if size > 1 else []
        command = [sys.executable, *launcher, "-m", "tests.gpu.observed_run", *words]
        done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
        assert done.returncode == 0, done.stderr[-6000:]
        assert "compiled again" not in done.stderr, done.stderr[-3000:]
        return Observed(folder)

    def check(self, family, size, dtype, *overrides, tolerance=None):
        """Against the oracle, which runs in float32 on the CPU."""
        if self.device == "cuda" and torch.cuda.device_count() < size:
            pytest.skip(f"needs {size} CUDA devices")
        result, expected = self.start(family, size, f"model.dtype={dtype}", *overrides), self.expected(family)
        tolerance = tolerance or {"float32": 1e-3, "bfloat16": 5e-2}[dtype]
        ours, start = result.outcome, load_file(self.adapter(family) / "adapter_model.safetensors")
        assert ours.losses == pytest.approx(expected.losses, rel=tolerance / 5)
        assert ours.grad_norms == pytest.approx(expected.grad_norms, rel=tolerance)
        moved, should = (
            torch.cat([(each.adapter[key] - start[key]).flatten() for key in start]) for each in (ours, expected)
        )
        assert (moved - should).norm() <= tolerance * should.norm()
        trained = oracle.load_adapted(self.model(family), result.folder / "adapter")
        assert result.column("eval_loss")[-1] == pytest.approx(oracle.mean_loss(trained, self.rows), rel=tolerance / 5)
        assert len(set(result.column("compiled_graphs"))) == 1
        return result
