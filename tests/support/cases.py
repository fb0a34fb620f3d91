"""A tiny model, a non-zero adapter and some rows, trained by ftkit on real ranks and by the oracle."""

import functools
import itertools
import json
import random
from dataclasses import dataclass
from pathlib import Path

import pytest
from safetensors.torch import load_file

from ftkit.cli.run import run_recipe
from ftkit.config.compose import compose
from tests.support import oracle
from tests.support.zoo import VOCABULARY, tiny_model

STEPS, BATCH_SIZE = 3, 5
RESIDENT, SHARDED = "parallel.keep_gathered=true", "parallel.keep_gathered=false"
# What `oracle.train` does by default.
SETTINGS = (
    "device=cpu",
    "model.dtype=float32",
    "dataset.shuffle=false",
    "dataset.allow_overlap=true",  # many tests validate on their training rows
    f"train.max_steps={STEPS}",
    f"train.global_batch_size={BATCH_SIZE}",
    "optimizer.lr=1e-2",
    "optimizer.eps=1e-4",
    "optimizer.weight_decay=0.1",
    "optimizer.max_grad_norm=0.5",
    "lr_scheduler.name=constant",
    "lr_scheduler.warmup_steps=0",
)


def make_row(length, supervised, seed, prefix=()):
    numbers = random.Random(seed)
    ids = [*prefix, *(numbers.randrange(3, VOCABULARY) for _ in range(length - len(prefix)))]
    return {"input_ids": ids, "labels": [-100] * (length - supervised) + ids[length - supervised :]}


def standard_rows():
    """Thirteen rows of odd lengths, so that the third step is short. Some share nested, partly supervised prefixes."""
    stem = make_row(12, 0, "stem")["input_ids"]
    shapes = [(23, 15, 12), (17, 3, 12), (5, 2, 0), (31, 28, 5), (9, 8, 0), (14, 6, 5), (27, 1, 0)]
    return [
        make_row(length, supervised, index, stem[:shared])
        for index, (length, supervised, shared) in enumerate((shapes * 2)[:13])
    ]


def write_rows(file, rows):
    Path(file).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return file


def run_ftkit(overrides):
    run_recipe(compose(overrides))


@dataclass
class Result:
    folder: Path

    @property
    def lines(self):
        return [json.loads(line) for line in (self.folder / "metrics.jsonl").read_text().splitlines()]

    def column(self, name):
        """A field of each line that has it, from step 1 on."""
        return [line[name] for line in self.lines if name in line and line["step"]]

    @property
    def plan(self):
        return json.loads((self.folder / "plan.json").read_text())

    @property
    def outcome(self):
        adapter = load_file(self.folder / "adapter" / "adapter_model.safetensors")
        return oracle.Outcome(self.column("loss"), self.column("grad_norm"), adapter)


def assert_same(ours, expected, tolerance=1e-4):
    assert ours.losses == pytest.approx(expected.losses, rel=tolerance, abs=1e-7)  # that of GRPO may be 0
    assert ours.grad_norms == pytest.approx(expected.grad_norms, rel=tolerance)
    assert ours.adapter.keys() == expected.adapter.keys()
    for key, tensor in expected.adapter.items():
        assert (ours.adapter[key] - tensor).norm() <= tolerance * tensor.norm(), key


class Cases:
    def __init__(self, folder, ranks, sharded=False):
        """Tiny models stay whole on each rank, unless `sharded` or a test's own keys have FSDP hold them."""
        self.folder, self.ranks, self.sharded = folder, ranks, sharded
        self._numbers = itertools.count()
        self.rows = standard_rows()
        self.data = write_rows(folder / "rows.jsonl", self.rows)
        self.model, self.adapter, self.expected = map(functools.cache, (self._model, self._adapter, self._expected))

    def fresh_path(self, suffix=""):
        return self.folder / f"{next(self._numbers)}{suffix}"

    def _model(self, family):
        tiny_model(family).save_pretrained(self.folder / family)
        return self.folder / family

    def _adapter(self, family, rank=4):
        oracle.write_random_adapter(self.model(family), folder := self.fresh_path(), rank)
        return folder

    def _expected(self, family):
        return oracle.train(self.model(family), self.adapter(family), self.rows, STEPS, BATCH_SIZE)

    def overrides(self, family, *overrides, rows=None):
        """A run from the non-zero adapter into a new folder. The self-check is off unless `overrides` turn it on."""
        data = self.data if rows is None else write_rows(self.fresh_path(".jsonl"), rows)
        paths = (f"model.path={self.model(family)}", f"lora.init_from={self.adapter(family)}", f"dataset.path={data}")
        settings = [*SETTINGS, *[SHARDED] * self.sharded]
        return [*settings, *paths, "train.self_check=off", f"output_dir={self.fresh_path()}", *overrides]

    def train(self, family, size, *overrides, rows=None):
        words = self.overrides(family, *overrides, rows=rows)
        self.ranks.run(size, run_ftkit, words)
        return Result(Path([word for word in words if word.startswith("output_dir=")][-1].partition("=")[2]))

    def check(self, family, size, *overrides):
        """Several ranks train twice, with sharded and with resident weights, unless `overrides` choose."""
        is_open = size > 1 and not any("keep_gathered" in word or "cpu_offload" in word for word in overrides)
        for residence in [[SHARDED], [RESIDENT]] if is_open else [[]]:
            result = self.train(family, size, *overrides, *residence)
            assert_same(result.outcome, self.expected(family))
        return result
