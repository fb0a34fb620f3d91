"""Which checkpoint a run continues from, and what may have changed since."""

import dataclasses
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ftkit.checkpoint.stored import Checkpoint, newest_whole, open_checkpoint
from ftkit.config.manifest import checkpoints_in, named_checkpoints
from ftkit.config.resume_defaults import KEYS_OF_THE_RUN, dotted_keys
from ftkit.config.schema import Config
from ftkit.errors import UserError
from ftkit.runtime import log
from ftkit.runtime.world import World

_OF_A_RUN = ("config.yaml", "metrics.jsonl", "adapter", "best", "checkpoints")
_FIXED = {
    "lora.rank": "the adapter's shape",
    "lora.alpha": "what the adapter computes",
    "lora.use_rslora": "what the adapter computes",
    "lora.use_dora": "what the adapter computes",
    "lora.rank_pattern": "the adapter's shape",
    "lora.alpha_pattern": "what the adapter computes",
    "lora.modules_to_save": "what is trained",
    "lora.ensure_weight_tying": "what is trained",
    "model.quantization": "the base weights",
    "optimizer.lora_plus_ratio": "how the two factors share the learning",
    "optimizer.name": "the meaning of the optimizer's state",
    "seed": "the order of the data",
    "dataset.shuffle": "the order of the data",
    "train.drop_last": "where an epoch ends",
    "train.max_steps_per_epoch": "where an epoch ends",
}
_OF_THE_LOSS = ("dpo.", "mlm.", "kd.ratio", "kd.temperature")


def find_checkpoint(config: Config, output: Path, world: World) -> Checkpoint | None:
    """Rank 0 chooses, so that all ranks take the same."""
    found = world.gather(_choose(config, output) if world.rank == 0 else None)[0]
    if found is None:
        return None
    if not found.folder.is_dir():
        raise UserError(f"Rank {world.rank} does not see {found.folder}. All nodes must share the folder of resume.")
    for name, before, now in _changed_keys(config, found):
        if name in ("model.vision_encoder", "model.projector") and "full" in (before, now):
            raise refusal(found, f"{name} was {before} and is now {now}, which changes what is trained")
        if name == "train.global_batch_size" and (config.train.drop_last or config.train.max_steps_per_epoch):
            raise refusal(found, f"{name} was {before} and is now {now}, which changes where an epoch ends")
        if name == "kd.teacher" and config.kd.teacher is None and config.resume == "auto":  # a path inherits it
            raise refusal(found, f"it was distilled from kd.teacher={before}, and this run has no teacher")
        if name in _FIXED:
            raise refusal(found, f"{name} was {before} and is now {now}, which changes {_FIXED[name]}")
    return found


def _choose(config: Config, output: Path) -> Checkpoint | None:
    own = list(checkpoints_in(output).values())
    held = next((name for name in _OF_A_RUN if (output / name).exists()), None)
    if config.resume == "auto":
        if held and not own and ((output / "adapter").exists() or not (output / "plan.json").exists()):
            raise UserError(
                f"output_dir={output} holds {'adapter' if (output / 'adapter').exists() else held} but no checkpoint "
                "to resume, and a fresh start would overwrite it. Choose another folder."
            )
        if (found := newest_whole(own)) is None:
            log.info(f"There is no whole checkpoint in {output}, so the run starts from the beginning.")
        return found

    named = named_checkpoints(config.resume) if config.resume else []
    if held and not (named and named[0].resolve().parent == (output / "checkpoints").resolve()):
        raise UserError(
            f"output_dir={output} already holds a run ({held}). Choose another folder, or continue it with resume=auto."
        )
    if config.resume and not named:
        log.info(
            f"resume={config.resume} is an adapter, not a checkpoint. Training continues from its weights; "
            "the optimizer, the schedule and the data position start afresh."
        )
    return (newest_whole(named[:-1]) or open_checkpoint(named[-1])) if named else None


def refusal(checkpoint: Checkpoint, difference: str) -> UserError:
    return UserError(
        f"Cannot resume {checkpoint.folder}: {difference}. Undo the change, or start a new run from its weights with "
        f"lora.init_from={checkpoint.folder} and another output_dir."
    )


def differences(before: Mapping[str, Any], now: Mapping[str, Any]) -> list[tuple[str, str, str]]:
    """Each name whose value differs, with both values as text."""
    names = [name for name in {**before, **now} if before.get(name) != now.get(name)]
    return [(name, _shown(before.get(name)), _shown(now.get(name))) for name in names]


def _shown(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value)


def _changed_keys(config: Config, checkpoint: Checkpoint) -> list[tuple[str, str, str]]:
    # A checkpoint from before a key existed was trained as its default says.
    defaults = {name: value for name, value in dotted_keys(Config()).items() if name in _FIXED}
    before, now = defaults | dict(checkpoint.manifest.config), dotted_keys(config)
    known = [name for name in KEYS_OF_THE_RUN if name in before and name != "lora.init_from"]
    return differences({name: before[name] for name in known}, {name: now[name] for name in known})


def loss_changed(config: Config, checkpoint: Checkpoint) -> bool:
    keys = _OF_THE_LOSS if config.kd.teacher else (*_OF_THE_LOSS, "kd.teacher")
    return any(name.startswith(keys) for name, _, _ in _changed_keys(config, checkpoint))


def as_recorded(config: Config, checkpoint: Checkpoint | None) -> Config:
    """With the adapter that the run began from, also where a checkpoint now stands in for it."""
    if checkpoint is None or not config.lora.init_from:
        return config
    stands_in = Path(config.lora.init_from).resolve().parent == checkpoint.folder.resolve().parent
    if not stands_in or not (first := checkpoint.manifest.config.get("lora.init_from")):
        return config
    return dataclasses.replace(config, lora=dataclasses.replace(config.lora, init_from=first))


def changed_input(subject: str, section: str, config: Config, checkpoint: Checkpoint, now: Mapping[str, Any]) -> str:
    """How an input's fingerprint differs from the checkpoint's, and which keys of `section` may be why."""
    found = differences(checkpoint.manifest.fingerprints.get(subject, {}), now)
    keys = [change for change in _changed_keys(config, checkpoint) if change[0].startswith(f"{section}.")]
    listed = "; ".join(f"{name} was {before} and is now {after}" for name, before, after in [*keys, *found[:4]])
    return f"the {subject} has changed ({section}.path={getattr(config, section).path}): {listed}"


def state_changes(config: Config, checkpoint: Checkpoint, plan: Mapping[str, Any], next_rate: float) -> None:
    step, steps, earlier = checkpoint.manifest.progress.step, plan["steps"], checkpoint.manifest.plan
    if step >= steps:
        log.info(f"The run is already finished: {checkpoint.folder} has done {step} steps, and the run has {steps}.")
        return
    log.info(f"Resuming from {checkpoint.folder}: {step} of {steps} steps are done.")
    changes = [*_changed_keys(config, checkpoint), *differences({name: earlier.get(name) for name in plan}, plan)]
    for name, before, now in changes:
        log.info(f"  Changed: {name} was {before} and is now {now}.")
    if any(name.startswith(("steps", "warmup_steps", "optimizer.lr", "lr_scheduler.")) for name, _, _ in changes):
        log.info(
            f"  The learning rate follows a new schedule: {config.lr_scheduler.name} over {steps} steps, "
            f"{plan['warmup_steps']} of them warm-up. Step {step + 1} takes {next_rate:.3g}."
        )
