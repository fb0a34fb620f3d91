"""A peer's job, given as JSON on the command line, and the metrics that it writes. It imports nothing of ftkit."""

import itertools
import json
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import torch

IGNORED = -100


class Job:
    def __init__(self) -> None:
        self.settings = json.loads(sys.argv[1])
        self.model, self.rank, self.steps, self.batch_size = map(
            self.settings.get, ("model", "rank", "steps", "batch_size")
        )
        self.dtype = getattr(torch, self.settings["dtype"])
        self.device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        wanted = self.settings.get("micro_batch", 1)
        self.micro_batch = self.batch_size if wanted == "all" else int(wanted)
        with open(self.settings["rows"]) as file:
            self.rows = [json.loads(line) for line in itertools.islice(file, self.steps * self.batch_size)]
        self.step, self.started = 0, time.perf_counter()

    def compile_blocks(self, blocks: Iterable[torch.nn.Module]) -> None:
        """With `compile=blocks`, compile each block by itself. They share their graphs, so it takes seconds."""
        if self.settings.get("compile") == "blocks":
            torch._dynamo.config.recompile_limit = 64  # past the limit, new shapes would run uncompiled
            for block in blocks:
                block.compile()

    def step_rows(self) -> list[dict]:
        return self.rows[self.step * self.batch_size : (self.step + 1) * self.batch_size]

    def finish_step(self, loss: float) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize()
            peak = torch.cuda.max_memory_allocated()
        else:
            peak = 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
        line = {
            "loss": loss,
            "tokens": sum(len(row.get("input_ids", ())) for row in self.step_rows()),
            "step_seconds": time.perf_counter() - self.started,
            "peak_memory_gib": peak / 2**30,
            "compiled_graphs": torch._dynamo.utils.counters["stats"]["unique_graphs"],
        }
        with open(Path(self.settings["folder"]) / "metrics.jsonl", "a") as file:
            file.write(json.dumps(line) + "\n")
        self.step, self.started = self.step + 1, time.perf_counter()

    def train(self, model: torch.nn.Module, summed_loss: Callable[[torch.Tensor, torch.Tensor], torch.Tensor]) -> None:
        """A plain loop, for the peers that bring none. `summed_loss` takes ids and their next tokens."""
        parameters = [each for each in model.parameters() if each.requires_grad]
        optimizer = torch.optim.AdamW(parameters, lr=2e-4, weight_decay=0, fused=True)
        while self.step < self.steps:
            count = sum(label != IGNORED for row in self.step_rows() for label in row["labels"][1:])
            total = torch.zeros((), device=self.device)
            for ids, targets in self._micro_batches():
                (loss := summed_loss(ids, targets) / count).backward()
                total += loss.detach()
            torch.nn.utils.clip_grad_norm_(parameters, 1.0)
            optimizer.step()
            optimizer.zero_grad()
            self.finish_step(total.item())

    def _micro_batches(self) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        def padded(sequences: list[list[int]], value: int) -> torch.Tensor:
            return torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, sequences)), True, value).to(self.device)

        for first in range(0, self.batch_size, self.micro_batch):
            rows = self.step_rows()[first : first + self.micro_batch]
            yield (
                padded([row["input_ids"] for row in rows], 0),
                padded([[*row["labels"][1:], IGNORED] for row in rows], IGNORED),
            )
