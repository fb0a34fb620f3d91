"""Checks of `ftkit run`. Each takes a shape from models.py, a kind of rows from rows.py, and further keys."""

import json
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import load_file

from qualify.context import Context, expect, ftkit
from qualify.models import Reference, model_folder
from qualify.rows import write_rows

_STEPS, _BATCH_SIZE, _ROWS = 6, 4, 8
_HELD_OUT = "held_out.jsonl"
_REWARD = "def checksum(completion_ids):\n    return [sum(ids) % 7 for ids in completion_ids]\n"
_BFLOAT16_TOLERANCE, _FLOAT32_TOLERANCE = 0.02, 1e-3


@dataclass(frozen=True)
class Run:
    folder: Path

    def column(self, name: str) -> list[float]:
        """One field of `metrics.jsonl`, from each line that has it."""
        lines = map(json.loads, (self.folder / "metrics.jsonl").read_text().splitlines())
        return [line[name] for line in lines if name in line]


def run(context: Context, name: str, *keys: object, ranks: int = 1, resumed_steps: int = 0) -> Run:
    """Train into the folder `name`. The self-check may not fall back, since a slower path would hide a fault."""
    folder = context.folder / name
    ftkit("run", f"device={context.device}", "train.self_check=error", f"output_dir={folder}", *keys, ranks=ranks)
    graphs = Run(folder).column("compiled_graphs")[resumed_steps:]
    expect(len(set(graphs)) == 1, f"a step compiled again: the numbers of graphs were {graphs}")
    return Run(folder)


def _short_run(context: Context, shape: str, kind: str) -> list[str]:
    """The keys of three epochs, each with a validation on other rows of the same kind."""
    write_rows(data := context.folder / "rows.jsonl", kind, _ROWS)
    write_rows(held_out := context.folder / _HELD_OUT, kind, _ROWS, seed=1)
    return [
        *(f"model.path={model_folder(context, shape)}", f"dataset.path={data}", f"dataset.val_path={held_out}"),
        *(f"train.max_steps={_STEPS}", f"train.global_batch_size={_BATCH_SIZE}", "eval.every_steps=2"),
        *("optimizer.lr=1e-3", "lr_scheduler.name=constant", "lr_scheduler.warmup_steps=0"),
    ]


def _largest_gap(ours: list[float], expected: list[float]) -> float:
    return float((torch.tensor(ours) / torch.tensor(expected) - 1).abs().max())


def learns(context: Context, shape: str, kind: str, *keys: str) -> str:
    """The run ends, compiles nothing late, and lowers its validation loss."""
    first, *_, last = run(context, "run", *_short_run(context, shape, kind), *keys).column("eval_loss")
    detail = f"the validation loss went from {first:.4g} to {last:.4g}"
    expect(last < first, detail)
    return detail


def supervised(context: Context, shape: str, kind: str, *keys: str) -> str:
    """As `learns`, and PEFT finds the same validation loss with the adapter that the run wrote."""
    return agrees_with_peft(context, model_folder(context, shape), learns(context, shape, kind, *keys))


def agrees_with_peft(context: Context, base: Path, detail: str) -> str:
    """Check the last validation loss of `learns` against PEFT's on `base`, and add that to the `detail` so far."""
    finished = Run(context.folder / "run")
    rows = list(map(json.loads, (context.folder / _HELD_OUT).read_text().splitlines()))
    expected = Reference(base, finished.folder / "adapter").loss(rows)
    detail += f", and PEFT finds {expected:.4g}"
    losses = finished.column("eval_loss")
    # Held against what was learned, since a random model's loss is nearly the same with any adapter.
    expect(abs(losses[-1] - expected) < 0.1 * (losses[0] - losses[-1]), detail)
    return detail


def distils(context: Context, shape: str, kind: str, *keys: str) -> str:
    """As `learns`, with another random model of the same shape as the teacher."""
    return learns(context, shape, kind, f"kd.teacher={model_folder(context, shape, seed=1)}", *keys)


def reinforces(context: Context, shape: str, kind: str, *keys: str) -> str:
    """GRPO's sampler and trainer agree on each token's probability. On a GPU the sampler replays CUDA graphs."""
    (reward := context.folder / "reward.py").write_text(_REWARD)
    own = (f"grpo.rewards=[{reward}:checksum]", "grpo.samples=4", "grpo.max_new_tokens=16", "grpo.beta=0.1")
    finished = run(context, "run", *_short_run(context, shape, kind), *own, *keys)
    gap, divergence = max(finished.column("sampler_gap")), finished.column("kl")
    detail = (
        f"the sampler's log-probabilities are {gap:.1e} from the trainer's, and the KL ends at {divergence[-1]:.1e}"
    )
    expect(gap < 5 * _BFLOAT16_TOLERANCE and divergence[-1] > divergence[0], detail)
    return detail


def resumes(context: Context, shape: str, kind: str, *keys: str) -> str:
    """A run that continues from the middle of another ends as that one did. In float32, which hides less."""
    saving = ("model.dtype=float32", "checkpoint.every_steps=3", "checkpoint.keep_last=null")
    unbroken = run(context, "unbroken", *_short_run(context, shape, kind), *saving, *keys)
    resumed = run(context, "resumed", f"resume={unbroken.folder / 'checkpoints/step_000003'}", resumed_steps=3)
    ours, expected = (load_file(each.folder / "adapter/adapter_model.safetensors") for each in (resumed, unbroken))
    adapter_gap = max(float((ours[key] - expected[key]).norm() / expected[key].norm()) for key in expected)
    loss_gap = _largest_gap(resumed.column("loss"), unbroken.column("loss"))
    detail = f"against the unbroken run, the losses differ by {loss_gap:.1e} and the adapter by {adapter_gap:.1e}"
    expect(loss_gap < _FLOAT32_TOLERANCE and adapter_gap < 10 * _FLOAT32_TOLERANCE, detail)
    return detail


def on_two_ranks(context: Context, shape: str, kind: str, *keys: str) -> str:
    """Two ranks, joined by NCCL on GPUs, give the losses and the gradient norms of one."""
    common = _short_run(context, shape, kind)
    one, two = run(context, "one", *common), run(context, "two", *common, *keys, ranks=2)
    loss_gap, norm_gap = (_largest_gap(two.column(name), one.column(name)) for name in ("loss", "grad_norm"))
    detail = f"against one rank, the losses differ by {loss_gap:.1e} and the gradient norms by {norm_gap:.1e}"
    expect(loss_gap < _BFLOAT16_TOLERANCE and norm_gap < 10 * _BFLOAT16_TOLERANCE, detail)
    return detail
