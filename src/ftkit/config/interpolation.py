"""OmegaConf's interpolations: escaping them, finding the keys that they refer to, and bounding what they cost."""

import functools
import re
from collections.abc import Iterator, Mapping
from typing import Any

from ftkit.errors import UserError

MAX_LOOKUPS = 10_000

# A key in `${key}`, or as the first argument of a resolver that looks one up. Leading dots make it relative.
_REFERENCE = re.compile(r"(?<!\\)(?:\\\\)*\$\{\s*(?:oc\.(?:select|dict\.\w+):\s*['\"]?)?(\.*)([\w.\[\]-]++)(?!\s*:)")
_HYDRA_RESOLVER = re.compile(r"(?<!\\)((?:\\\\)*\$\{)hydra:\s*")


def escape(value: Any) -> Any:
    """Keep OmegaConf from reading `${` in finished text as an interpolation."""
    return _map_text(value, lambda text: re.sub(r"(\\*)\$\{", r"\1\1\\${", text))


def with_hydra_as_key(value: Any) -> Any:
    """Turn `${hydra:job.num}` into `${hydra.job.num}`. Hydra's resolver reads a global that only `@hydra.main` sets."""
    return _map_text(value, lambda text: _HYDRA_RESOLVER.sub(r"\1hydra.", text))


def _map_text(value: Any, change: Any) -> Any:
    """Apply `change` to every string in nested lists and dicts."""
    if isinstance(value, dict):
        return {name: _map_text(item, change) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_map_text(item, change) for item in value]
    return change(value) if isinstance(value, str) else value


def references(name: str, value: Any) -> Iterator[tuple[str, str]]:
    """Yield a pair of dotted keys for each interpolation in the key `name`: where it stands, and what it refers to."""
    if isinstance(value, dict | list):
        for part, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from references(f"{name}.{part}".lstrip("."), item)
    elif isinstance(value, str):
        for dots, target in _REFERENCE.findall(value):
            parents = name.split(".")[: -len(dots)] if dots else []
            yield name, ".".join([*parents, *re.findall(r"[\w-]+", target)])


def overlap(first: str, second: str) -> bool:
    """Return whether two dotted keys are the same, or one is inside the other."""
    return f"{first}.".startswith(f"{second}.") or f"{second}.".startswith(f"{first}.")


def check_cost(tree: Mapping[str, Any]) -> None:
    """Refuse interpolations that multiply, such as ten keys that each repeat the previous one ten times."""
    targets: dict[str, list[str]] = {}
    for name, target in references("", tree):
        targets.setdefault(name, []).append(target)
    visiting: set[str] = set()

    @functools.cache
    def lookups(target: str) -> int:
        """Count the look-ups that resolving a key takes. OmegaConf repeats them at each reference."""
        if target in visiting:
            return 0  # OmegaConf reports a cycle
        visiting.add(target)
        return sum(1 + lookups(inner) for name in targets if overlap(name, target) for inner in targets[name])

    if sum(map(len, targets.values())) > MAX_LOOKUPS // 10 or sum(map(lookups, targets)) > MAX_LOOKUPS:
        raise UserError(f"The config has too many interpolations: resolving them takes over {MAX_LOOKUPS:,} look-ups.")
