"""Each recipe with variants of the adapter mixed in: the keys of a run, and the same job for the oracle."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.data.tiny import VOCABULARY, byte_tokenizer
from tests.support import losses, oracle, pictures, preferences, variants
from tests.support.cases import write_rows
from tests.support.zoo import tiny_model

_ENDS = [*variants.PROJECTIONS, "embed_tokens", "lm_head"]
_WIDE_HEADS = {"head_dim": 32}  # a GPU's kernels take no less than 16


@dataclass(frozen=True)
class Job:
    keys: tuple
    base: Path
    adapter: Path
    rows: list
    step_loss: Callable = oracle.next_token_loss

    def expected(self, steps, batch_size, **options):
        outcome = oracle.train(
            self.base, self.adapter, self.rows, steps, batch_size, step_loss=self.step_loss, **options
        )
        outcome.adapter = {key: each for key, each in outcome.adapter.items() if ".base_layer.weight" not in key}
        return outcome


class Jobs:
    """`jobs(name)` makes one, once."""

    def __init__(self, cases):
        self.cases, self._made = cases, functools.cache(lambda name: getattr(self, f"_{name}")())

    def __call__(self, name):
        return self._made(name)

    def _model(self, family, **changes):
        tiny_model(family, **changes).save_pretrained(folder := self.cases.fresh_path())
        return folder

    def _adapter(self, base, **options):
        return variants.write_adapter(base, self.cases.fresh_path(), **options)

    def _keys(self, recipe, base, adapter, rows):
        data = rows if isinstance(rows, Path) else write_rows(self.cases.fresh_path(".jsonl"), rows)
        paths = {"model.path": base, "lora.init_from": adapter, "dataset.path": data, "dataset.val_path": data}
        return f"recipe={recipe}_distributed", *(f"{key}={path}" for key, path in paths.items())

    def _dora(self):
        base, rows = self._model("llama", **_WIDE_HEADS), self.cases.rows
        adapter = self._adapter(base, use_dora=True, target_modules=_ENDS)
        return Job(self._keys("lora", base, adapter, rows), base, adapter, rows)

    def _qlora(self):
        pytest.importorskip("bitsandbytes")
        base, rows, adapter = self._model("mixtral", **_WIDE_HEADS), self.cases.rows, self.cases.fresh_path()
        oracle.write_random_adapter(base, adapter)
        dequantised = variants.write_dequantised(base, self.cases.fresh_path())
        return Job(self._keys("qlora", base, adapter, rows), dequantised, adapter, rows)

    def _dpo(self):
        base = self._model("llama", vocab_size=VOCABULARY, **_WIDE_HEADS)
        byte_tokenizer(preferences.TEMPLATE, pad_token="<s>").save_pretrained(base)
        adapter = self._adapter(base, use_dora=True, modules_to_save=["lm_head"])
        loss = preferences.smoothed_loss(base, adapter, beta=0.1, smoothing=0.0)
        return Job(self._keys("lora_dpo", base, adapter, preferences.PAIRS), base, adapter, preferences.PAIRS, loss)

    def _mlm(self):
        base, rows = self._model("modernbert", hidden_size=64), losses.masked_rows()
        adapter = self._adapter(base, use_dora=True, target_modules=["Wqkv", "Wi", "Wo"], modules_to_save=["head"])
        return Job(self._keys("lora_mlm", base, adapter, rows), base, adapter, rows, losses.masked_loss)

    def _kd(self):
        base, teacher, rows = self._model("llama", **_WIDE_HEADS), self._model("gemma3"), self.cases.rows
        adapter = self._adapter(base, use_dora=True, target_modules=_ENDS)
        keys = (*self._keys("lora_kd", base, adapter, rows), f"kd.teacher={teacher}", "kd.temperature=2")
        return Job(keys, base, adapter, rows, losses.distillation_loss(teacher, ratio=0.5, temperature=2))

    def _idefics3(self):
        return self._images("idefics3", ("dora", "lora"))

    def _llama4(self):
        return self._images("llama4", ("lora", "full"))

    def _images(self, family, modes):
        def loss(model, rows):
            return sum(pictures.summed_loss(model, row) for row in rows) / oracle.label_count(rows)

        seen = pictures.PictureCases(self.cases)
        base, adapter = seen.model(family), seen.adapter(family, modes)
        return Job(self._keys("lora", base, adapter, seen.data), base, adapter, seen.inputs(family), loss)
