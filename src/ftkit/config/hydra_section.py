"""The `hydra` section of a config: which of its keys ftkit obeys, and the values that interpolations may read."""

import re
from collections.abc import Sequence

from omegaconf import DictConfig, open_dict

from ftkit.config.interpolation import references, with_hydra_as_key
from ftkit.config.layers import Layer, TypedText
from ftkit.config.sources import Sources
from ftkit.errors import UserError

_OBEYED = ("run.dir", "sweep.dir", "sweep.subdir", "launcher", "sweeper", "mode", "searchpath", "job.name")
_EXCLUDED_KEYS = "job.config.override_dirname.exclude_keys"
_OBEYED_KEYS = (*_OBEYED, _EXCLUDED_KEYS)
# Teams often set these, and they say what ftkit does anyway.
_AS_IT_IS = {"job.chdir": (False, "false", "False"), "output_subdir": (None, "null"), "verbose": (False, "false")}
_GROUPS_AS_THEY_ARE = {f"hydra/{name}_logging": (None, "none", "disabled", "default") for name in ("job", "hydra")}
_PLUGIN_GROUPS = ("hydra/launcher", "hydra/sweeper")


def hydra_section(sources: Sources, overrides: Sequence[str], job_number: int | None) -> DictConfig | None:
    """Return Hydra's own config before the user's keys, or None if nothing needs it: it takes a tenth of a second.

    `job_number` is a run's place in its sweep.
    """
    groups = {group: option for group, option in sources.choices.options.items() if group.startswith("hydra/")}
    keys = [(name, value) for layer in sources.layers for name, value in _texts(layer)]
    for group, option in groups.items():
        if not group.startswith(_PLUGIN_GROUPS) and option not in _GROUPS_AS_THEY_ARE.get(group, ()):
            raise UserError(f"{group}={option} has no effect in ftkit, which writes its own log. Leave it out.")
    own = [(name.removeprefix("hydra."), value) for name, value in keys if name.partition(".")[0] == "hydra"]
    for name, value in own:
        if name in ("launcher", "sweeper"):
            raise UserError(f"hydra.{name} is a section. To choose a plugin, write hydra/{name}={value}.")
        if name in ("hydra", "run", "sweep"):
            raise UserError(f"{name} is a section of Hydra's, not a value. Set a key in it, such as hydra.run.dir.")
        if not f"{name}.".startswith(tuple(f"{key}." for key in _OBEYED_KEYS)) and value not in _AS_IT_IS.get(name, ()):
            raise UserError(f"hydra.{name} has no effect in ftkit, which obeys: hydra.{', hydra.'.join(_OBEYED)}.")
    targets = [target for name, value in keys for _, target in references(name, with_hydra_as_key(value))]
    if not (groups or own or any(target.startswith("hydra.") for target in targets)):
        return None

    section = sources.search_path.hydra_config(sources.choices)
    naming = section.job.config.override_dirname
    excluded = re.findall(r"[\w./-]+", str(dict(own).get(_EXCLUDED_KEYS, "")))
    task = [word for word in overrides if not word.lstrip("+~").startswith(("hydra.", "hydra/"))]
    named = sorted(word for word in task if word.lstrip("+~").partition("=")[0] not in excluded)
    with open_dict(section):
        section.job.name = "ftkit"
        section.job.override_dirname = naming.item_sep.join(named).replace("${", "{")
        section.runtime.choices.update(sources.choices.options)
        is_swept = job_number is not None and "sweep.dir" in dict(own)
        section.runtime.output_dir = "${hydra.sweep.dir}" if is_swept else "${hydra.run.dir}"
        if job_number is not None:
            section.job.num, section.job.id = job_number, str(job_number)
    return section


def _texts(layer: Layer) -> list[tuple[str, object]]:
    return [(name, value.text if isinstance(value, TypedText) else value) for name, value in layer.keys.items()]


def with_output_dir(layers: list[Layer], in_sweep: bool) -> list[Layer]:
    """Make `hydra.run.dir` set `output_dir` in its layer. In a sweep, `hydra.sweep.dir` does, and is stronger."""
    key = "hydra.run.dir"
    if in_sweep and any("hydra.sweep.dir" in layer.keys for layer in layers):
        key = "hydra.sweep.dir"
    changed = []
    for layer in layers:
        texts = dict(_texts(layer))
        is_its_source = "output_dir" in (target for _, target in references(key, texts.get(key)))
        refers_to_it = "${hydra" in str(texts.get("output_dir"))
        if key in texts and not is_its_source and (texts.get("output_dir") is None or refers_to_it):
            layer = layer._replace(keys=layer.keys | {"output_dir": texts.get("output_dir") or f"${{{key}}}"})
        changed.append(layer)
    return changed
