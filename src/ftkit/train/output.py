"""A run's folder. Rank 0 writes it."""

import contextlib
import dataclasses
import json
import os
import re
import shutil
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from torch import nn

from ftkit.checkpoint.adapter_files import gather_adapter, write_adapter
from ftkit.config.compose import to_yaml
from ftkit.config.schema import Config
from ftkit.errors import UserError
from ftkit.plan.plan import Plan
from ftkit.runtime.device import GIB
from ftkit.runtime.world import World

_OF_A_RUN = ("config.yaml", "metrics.jsonl", "adapter", "checkpoints")


@dataclass(frozen=True)
class Output:
    folder: Path
    writes: bool

    def begin(self, config: Config, plan: Plan) -> None:
        """Only from here on does the folder hold a run, so a start that fails can be repeated as it was typed."""
        if not self.writes:
            return
        choices = {key: {"value": value, "reason": reason} for key, value, reason in plan.choices}
        summary = {"parallel": dataclasses.asdict(plan.layout), "estimated_memory_gib": round(plan.memory / GIB, 2)}
        with self._writing():
            # Without its folder, the file repeats the run in a new one.
            (self.folder / "config.yaml").write_text(to_yaml(dataclasses.replace(config, output_dir=None)), "utf-8")
            (self.folder / "plan.json").write_text(json.dumps(choices | summary, indent=2) + "\n")

    def append_metrics(self, line: Mapping[str, float]) -> None:
        if self.writes:
            with self._writing(), open(self.folder / "metrics.jsonl", "a") as file:
                file.write(json.dumps(line) + "\n")

    def save_adapter(self, model: nn.Module, config: Config, tokenizer: Any) -> None:
        """Every rank must call it. The folder appears whole or not at all."""
        tensors = gather_adapter(model, keep=self.writes)
        if self.writes:
            with self._writing():
                aside = self.folder / ".adapter.partial"
                shutil.rmtree(aside, ignore_errors=True)
                write_adapter(aside, tensors, model, config, tokenizer)
                aside.rename(self.folder / "adapter")

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except (OSError, SafetensorError) as error:
            raise UserError(f"Cannot write to output_dir={self.folder}: {error}") from error


def claim_output(config: Config, world: World) -> Output:
    folder = Path(world.gather(config.output_dir or _default_folder(config))[0]).expanduser()
    output = Output(folder, writes=world.rank == 0)
    if output.writes:
        if held := [name for name in _OF_A_RUN if (folder / name).exists()]:
            raise UserError(f"output_dir={folder} already holds a run ({held[0]}). Choose another folder.")
        with output._writing():
            folder.mkdir(parents=True, exist_ok=True)
        if not os.access(folder, os.W_OK):
            raise UserError(f"Cannot write to output_dir={folder}. Choose another folder.")
    return output


def _default_folder(config: Config) -> str:
    model = re.sub(r"[^\w.-]+", "-", Path(config.model.path).name)
    return f"runs/{model}-{Path(config.recipe).stem}-{time.strftime('%Y%m%d-%H%M%S')}"
