"""What the tests of resuming share."""

import shutil

import torch

from tests.support.cases import Result

# Shuffled, with a warm-up and a decay, so that a wrong position or step shows. Three steps an epoch.
SCHEDULE = (
    "dataset.shuffle=true",
    "train.max_steps=6",
    "lr_scheduler.name=cosine",
    "lr_scheduler.warmup_steps=1",
    "checkpoint.keep_last=null",
)
_EXACT = ("step", "loss", "grad_norm", "lr", "tokens", "supervised_tokens", "eval_loss")


def checkpoint(run, step):
    return run.folder / "checkpoints" / f"step_{step:06d}"


def saved_names(run):
    return sorted(each.name for each in (run.folder / "checkpoints").iterdir())


def died_after(cases, run, step):
    """A copy of the run without its adapter and its later checkpoints. The later metrics stay, the last one torn."""
    copy = Result(shutil.copytree(run.folder, cases.fresh_path()))
    later = [each for each in (copy.folder / "checkpoints").iterdir() if each > checkpoint(copy, step)]
    for folder in (copy.folder / "adapter", *later):
        shutil.rmtree(folder)
    (copy.folder / "metrics.jsonl").write_text((run.folder / "metrics.jsonl").read_text()[:-30])
    return copy


def auto(run):
    return "resume=auto", f"output_dir={run.folder}"


def assert_identical(ours, expected):
    lines = [[{name: line.get(name) for name in _EXACT} for line in run.lines] for run in (ours, expected)]
    assert lines[0] == lines[1]
    torch.testing.assert_close(ours.outcome.adapter, expected.outcome.adapter, rtol=0, atol=0)


def files_of(folder):
    return {each: (each.read_bytes(), each.stat().st_mtime_ns) for each in folder.rglob("*") if each.is_file()}
