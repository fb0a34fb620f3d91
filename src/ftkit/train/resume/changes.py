"""Comparing a run with the checkpoint that it resumes: which changes are refused, and which are reported."""

import dataclasses
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ftkit.checkpoint.stored import Checkpoint, file_checksum
from ftkit.config.adapter_defaults import WEIGHTS_FILE, find_adapter
from ftkit.config.dataset import MixEntry
from ftkit.config.fields import Holds
from ftkit.config.layers import Composed
from ftkit.config.recipes import is_own_recipe, recipe_file, recipe_sections
from ftkit.config.resume_defaults import dotted_keys, keys_of_the_run
from ftkit.config.schema import Config
from ftkit.config.trust import holds_by_key, may_inherit
from ftkit.errors import UserError
from ftkit.plan.plan import Plan
from ftkit.runtime import log

# Among a checkpoint's fingerprints.
FIRST_ADAPTER, HUB_COMMITS, VALIDATION_WEIGHTS = "first adapter", "hub commits", "validation weights"
OWN_RECIPE = "recipe's file"
# The keys that cannot change, each with what it decides.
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
    "model.vocab_size": "the base weights",
    "model.text_only": "the adapter's names",
    "optimizer.lora_plus_ratio": "how the two factors share the learning",
    "optimizer.name": "the meaning of the optimizer's state",
    "seed": "the order of the data",
    "dataset.shuffle": "the order of the data",
    "train.drop_last": "where an epoch ends",
    "train.max_steps_per_epoch": "where an epoch ends",
}
# The inputs are compared by their content, and the run's length by its planned steps. The rest only watch and save.
_NOT_OF_THE_UPDATES = (
    *("recipe", "model.", "dataset.", "lora.init_from", "lora.target_modules"),
    *("train.epochs", "train.max_steps", "checkpoint.", "eval."),
)


def keys_of_the_updates(config: Config) -> list[str]:
    """Return the keys that decide what each step's update is."""
    holds = holds_by_key(type(config))
    names = keys_of_the_run(type(config))
    return [name for name in names if not name.startswith(_NOT_OF_THE_UPDATES) and holds[name] is not Holds.INPUT]


def planned_values(plan: Plan, ranks: int) -> dict[str, Any]:
    """Return what a checkpoint records of the values that `auto` keys have taken."""
    dtype = str(plan.dtype).removeprefix("torch.")
    return {"steps": plan.steps, "warmup_steps": plan.warmup_steps, "dtype": dtype, "ranks": ranks}


def refuse_changed_keys(composed: Composed, found: Checkpoint) -> None:
    """Refuse a config under which the checkpoint's state would mean something else."""
    config = composed.config
    _refuse_forgotten_code(composed, found)
    for name, before, now in _changed_keys(config, found):
        if name in ("model.vision_encoder", "model.projector") and "full" in (before, now):
            raise refusal(found, f"{name} was {before} and is now {now}, which changes what is trained")
        if name == "train.global_batch_size" and (config.train.drop_last or config.train.max_steps_per_epoch):
            raise refusal(found, f"{name} was {before} and is now {now}, which changes where an epoch ends")
        if name == "kd.teacher" and config.kd.teacher is None and config.resume == "auto":  # a path inherits it
            raise refusal(found, f"it was distilled from kd.teacher={before}, and this run has no teacher")
        if name in _FIXED:
            raise refusal(found, f"{name} was {before} and is now {now}, which changes {_FIXED[name]}")


def _refuse_forgotten_code(composed: Composed, checkpoint: Checkpoint) -> None:
    """Refuse to resume a user's recipe unless it, and any key of it that may name code, is named again.

    A checkpoint never chooses code.
    """
    config, saved = composed.config, checkpoint.manifest.config
    if is_own_recipe(recipe := str(saved.get("recipe"))) and "recipe" not in composed.origins:
        fault = f"{checkpoint.folder} was trained with recipe={recipe}, and a checkpoint never chooses code to run."
        if {name.partition(".")[0] for name in saved} - vars(config).keys():  # the recipe's own keys would be lost
            raise UserError(f"{fault} Name the recipe again, or set recipe={config.recipe} to go on with that one.")
        log.warn(f"{fault} The run goes on with recipe={config.recipe}.")
    holds, sections = holds_by_key(type(config)), recipe_sections(type(config))
    for name, before, _ in _changed_keys(config, checkpoint):
        is_forgotten = name.partition(".")[0] in (*sections, "eval") and name not in composed.origins
        if is_forgotten and not may_inherit(holds[name], saved[name]):
            raise UserError(
                f"{checkpoint.folder} was trained with {name}={before}, and a checkpoint supplies no text that might "
                "name code or a file. Set that key again."
            )


def refusal(checkpoint: Checkpoint, difference: str) -> UserError:
    """Return the error for a difference that rules out resuming, with the way to go on from the weights."""
    return UserError(
        f"Cannot resume {checkpoint.folder}: {difference}. Undo the change, or start a new run from its weights with "
        f"lora.init_from={checkpoint.folder} and another output_dir."
    )


def differences(before: Mapping[str, Any], now: Mapping[str, Any]) -> list[tuple[str, str, str]]:
    """Return each name whose value differs, with both values as text."""
    names = [name for name in {**before, **now} if before.get(name) != now.get(name)]
    return [(name, _shown(before.get(name)), _shown(now.get(name))) for name in names]


def _shown(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value)


def _changed_keys(config: Config, checkpoint: Checkpoint) -> list[tuple[str, str, str]]:
    """Return the name, the checkpoint's value and the present value of each key of the run that differs."""
    # A checkpoint from before a key existed was trained as its default says.
    defaults = {name: value for name, value in dotted_keys(Config()).items() if name in _FIXED}
    before, now = defaults | dict(checkpoint.manifest.config), dotted_keys(config)
    if isinstance(mix := before.get("dataset.mix"), list):  # and likewise for the keys of a mix's entries
        before["dataset.mix"] = [dict.fromkeys(vars(MixEntry(""))) | entry for entry in mix if isinstance(entry, dict)]
    known = [name for name in keys_of_the_run(type(config)) if name in before and name != "lora.init_from"]
    return differences({name: before[name] for name in known}, {name: now[name] for name in known})


def loss_changed(config: Config, checkpoint: Checkpoint) -> bool:
    """Return whether the recipe's file or one of its keys has changed.

    A key that names an input, such as a teacher, counts only if it is now unset.
    """
    if _recipe_edited(config, checkpoint):
        return True
    holds, sections, now = holds_by_key(type(config)), recipe_sections(type(config)), dotted_keys(config)
    changed = [name for name, _, _ in _changed_keys(config, checkpoint) if name.partition(".")[0] in sections]
    return any(holds[name] is not Holds.INPUT or now[name] is None for name in changed)


def selection_changed(config: Config, checkpoint: Checkpoint) -> bool:
    """Return whether the best step is now chosen by another figure than in the checkpoint."""
    saved, keys = checkpoint.manifest.config, config.eval
    has_other_limit = keys.select != "loss" and saved.get("eval.max_new_tokens") != keys.max_new_tokens
    return saved.get("eval.select", "loss") != keys.select or has_other_limit


def as_recorded(config: Config, checkpoint: Checkpoint | None) -> Config:
    """Return the config to store. It names the run's first adapter, also where a checkpoint now stands in for it."""
    if checkpoint is None or not config.lora.init_from:
        return config
    if not _checkpoint_stands_in(config, checkpoint) or not (first := checkpoint.manifest.config.get("lora.init_from")):
        return config
    return dataclasses.replace(config, lora=dataclasses.replace(config.lora, init_from=first))


def _checkpoint_stands_in(config: Config, checkpoint: Checkpoint) -> bool:
    adapter = config.lora.init_from
    return bool(adapter) and Path(str(adapter)).resolve().parent == checkpoint.folder.resolve().parent


def first_adapter_fingerprint(config: Config) -> dict[str, str]:
    """Identify the adapter of `lora.init_from` by its weights."""
    if not config.lora.init_from or not (file := find_adapter(config.lora.init_from) / WEIGHTS_FILE).is_file():
        return {}
    return {"checksum": file_checksum(file)}


def own_recipe_fingerprint(config: Config) -> dict[str, str]:
    """Identify a user's recipe by its file's content. The modules that it imports are not included."""
    return {"checksum": file_checksum(recipe_file(config.recipe))} if is_own_recipe(config.recipe) else {}


def _recipe_edited(config: Config, checkpoint: Checkpoint) -> bool:
    """Return whether the checkpoint recorded a user's recipe, and the run now has other code."""
    recorded = checkpoint.manifest.fingerprints.get(OWN_RECIPE)
    return recorded is not None and recorded != own_recipe_fingerprint(config)


def refuse_idle_changes(config: Config, checkpoint: Checkpoint, plan: Plan, fingerprints: Mapping[str, Any]) -> None:
    """Refuse a change to a run that has no step left to do. It would end well, and pass the old adapter off as new."""
    manifest, step = checkpoint.manifest, checkpoint.manifest.progress.step
    has_stopped = step < plan.steps and manifest.progress.is_out_of_patience(config.eval.patience)
    if step < plan.steps and not has_stopped:
        return
    changed = {name: f"{name} was {before} and is now {now}" for name, before, now in _changed_keys(config, checkpoint)}
    # These count only where they resolve to another value.
    resolved = {"lr_scheduler.warmup_steps": manifest.plan.get("warmup_steps") != plan.warmup_steps}
    resolved["model.dtype"] = manifest.plan.get("dtype") != str(plan.dtype).removeprefix("torch.")
    of_the_updates = keys_of_the_updates(config)
    changes = [text for name, text in changed.items() if resolved.get(name, name in of_the_updates)]
    if has_stopped and manifest.plan.get("steps") != plan.steps:
        changes.append(f"the run had {manifest.plan.get('steps')} steps and now has {plan.steps}")
    if step > plan.steps:
        changes.append(f"the run now has only {plan.steps}")
    if manifest.fingerprints.get("training data") != fingerprints.get("training data"):  # with dataset.allow_change
        changes.append("the training data has changed")
    if _first_adapter_changed(config, checkpoint):
        changes.append(f"lora.init_from={config.lora.init_from or 'null'} is not what it began from")
    if _recipe_edited(config, checkpoint):
        changes.append(f"recipe={config.recipe} is not the code that it was trained with")
    if config.keeps_best and manifest.is_final:
        if manifest.fingerprints.get("validation data") != fingerprints.get("validation data"):
            changes.append("its best adapter was chosen on other validation data")
        if manifest.progress.best_step is None:
            changes.append("it kept no best adapter, as checkpoint.keep_best or eval.select now ask")
        elif selection_changed(config, checkpoint):
            changes.append("its best adapter was chosen by another figure than eval.select now names")
    if changes and has_stopped:
        raise UserError(
            f"{checkpoint.folder} stopped early after {step} steps, so this would change nothing: "
            f"{'; '.join(changes)}. "
            "To train anew, choose another output_dir. To go on, raise eval.patience."
        )
    if changes:
        raise UserError(
            f"{checkpoint.folder} has done {step} steps and none is left, so this would change nothing: "
            f"{'; '.join(changes)}. To train anew, choose another output_dir. To go on, raise train.epochs or "
            "train.max_steps."
        )


def _first_adapter_changed(config: Config, checkpoint: Checkpoint) -> bool:
    """Return whether `lora.init_from` is another adapter than the one that the run began from."""
    if _checkpoint_stands_in(config, checkpoint):
        return False
    if (recorded := checkpoint.manifest.fingerprints.get(FIRST_ADAPTER)) is not None:
        return recorded != first_adapter_fingerprint(config)
    paths = (checkpoint.manifest.config.get("lora.init_from"), config.lora.init_from)  # all that ftkit 0.1 recorded
    return len({path and Path(str(path)).expanduser().resolve() for path in paths}) > 1


def changed_input(subject: str, section: str, config: Config, checkpoint: Checkpoint, now: Mapping[str, Any]) -> str:
    """Say how an input's fingerprint differs from the checkpoint's, and which keys of `section` may be why."""
    found = differences(checkpoint.manifest.fingerprints.get(subject, {}), now)
    keys = [change for change in _changed_keys(config, checkpoint) if change[0].startswith(f"{section}.")]
    listed = "; ".join(f"{name} was {before} and is now {after}" for name, before, after in [*keys, *found[:4]])
    return f"the {subject} has changed ({section}.path={getattr(config, section).path}): {listed}"


def check_same_examples(config: Config, checkpoint: Checkpoint | None, now: Mapping[str, Any]) -> None:
    """Refuse to resume on training data with another fingerprint, unless `dataset.allow_change` is set."""
    if checkpoint is None or checkpoint.manifest.fingerprints.get("training data") == now:
        return
    change = changed_input("training data", "dataset", config, checkpoint, now)
    if not config.dataset.allow_change:
        raise UserError(
            f"Cannot resume {checkpoint.folder}: {change}. A newer ftkit may also read the same file differently. "
            "To go on with the checkpoint's weights, optimizer and step on today's examples, add "
            "dataset.allow_change=true. Or undo the change, or start a new run from its weights with "
            f"lora.init_from={checkpoint.folder} and another output_dir."
        )
    log.warn(f"The run goes on although {change}. In this epoch, some examples may be repeated or missed.")


def report_changes(config: Config, checkpoint: Checkpoint, plan: Mapping[str, Any], next_rate: float) -> None:
    """Tell the user where the run resumes, and each key or planned value that has changed."""
    step, steps, earlier = checkpoint.manifest.progress.step, plan["steps"], checkpoint.manifest.plan
    if step < steps and checkpoint.manifest.progress.is_out_of_patience(config.eval.patience):
        log.info(f"The run is already finished: {checkpoint.folder} stopped early after {step} steps.")
        return
    if step >= steps:
        log.info(f"The run is already finished: {checkpoint.folder} has done {step} steps, and the run has {steps}.")
        return
    log.info(f"Resuming from {checkpoint.folder}: {step} of {steps} steps are done.")
    changes = [*_changed_keys(config, checkpoint), *differences({name: earlier.get(name) for name in plan}, plan)]
    for name, before, now in changes:
        log.info(f"  Changed: {name} was {before} and is now {now}.")
    if _first_adapter_changed(config, checkpoint):
        log.info("  Changed: the adapter in lora.init_from. The run goes on from the checkpoint's weights.")
    if _recipe_edited(config, checkpoint):
        log.info(f"  Changed: the recipe's code. The run goes on with {config.recipe} as it is now.")
    if any(name.startswith(("steps", "warmup_steps", "optimizer.lr", "lr_scheduler.")) for name, _, _ in changes):
        log.info(
            f"  The learning rate follows a new schedule: {config.lr_scheduler.name} over {steps} steps, "
            f"{plan['warmup_steps']} of them warm-up. Step {step + 1} takes {next_rate:.3g}."
        )
