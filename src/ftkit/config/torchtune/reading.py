"""A torchtune config whose every key must be accounted for: carried over, without effect here, or refused."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from ftkit.errors import UserError

COMPONENT = "_component_"
_REQUIRED = object()
_NOUNS = {
    int: "a whole number",
    float: "a number",
    str: "text",
    bool: "True or False",
    list: "a list",
    dict: "a mapping",
}


@dataclass
class Findings:
    """What the conversion has found so far."""

    keys: dict[str, Any] = field(default_factory=dict)  # ftkit's, by dotted name
    counterparts: dict[str, str] = field(default_factory=dict)  # from torchtune's key to ftkit's
    without_effect: list[str] = field(default_factory=list)
    differences: list[str] = field(default_factory=list)
    refusals: list[str] = field(default_factory=list)


class Section:
    """One mapping of a torchtune config. Reading a key takes it out, so `finish` sees those that no rule knows."""

    def __init__(self, values: Mapping[str, Any], findings: Findings, prefix: str = "") -> None:
        self._left, self.findings, self._prefix = dict(values), findings, prefix

    def name(self, key: str) -> str:
        return f"{self._prefix}{key}"

    def peek(self, key: str) -> Any:
        return self._left.get(key)

    def take(self, key: str, kind: Any, default: Any = _REQUIRED) -> Any:
        """Remove a key, and return its value. `kind` is a type or a tuple of types. A null counts as absent."""
        value, kinds = self._left.pop(key, None), kind if isinstance(kind, tuple) else (kind,)
        if value is None:
            if default is _REQUIRED:
                raise UserError(f"{self.name(key)} is missing.")
            return default
        if type(value) not in kinds and not (float in kinds and type(value) is int):
            raise UserError(
                f"{self.name(key)} cannot be {value!r}. It takes {' or '.join(map(_NOUNS.__getitem__, kinds))}."
            )
        return value

    def section(self, key: str, required: bool = False) -> "Section":
        values = self.take(key, dict) if required else self.take(key, dict, {})
        return Section(values, self.findings, f"{self.name(key)}.")

    def sections(self, key: str) -> Iterator["Section"]:
        """Yield the section under a key, or each of a list of them."""
        values = self.take(key, (dict, list))
        if isinstance(values, dict):
            yield Section(values, self.findings, f"{self.name(key)}.")
            return
        if not values or not all(isinstance(each, dict) for each in values):
            raise UserError(f"{self.name(key)} must be a mapping or a list of mappings.")
        for index, each in enumerate(values):
            yield Section(each, self.findings, f"{self.name(key)}[{index}].")

    def __bool__(self) -> bool:
        return bool(self._left)

    def component(self, known: Collection[str], kind: str) -> str | None:
        """Take `_component_`, and return the last part of its name. One that is not `known` is refused: None."""
        written = self.take(COMPONENT, str)
        public = ".".join(part for part in written.split(".") if not part.startswith("_"))
        if public in known:
            return public.rpartition(".")[2]
        names = ", ".join(sorted({name.rpartition(".")[2] for name in known}))
        self.abandon(f"{written} is not among the {kind} that carry over ({names}).")
        return None

    def abandon(self, why: str) -> None:
        """Refuse the component. Its arguments mean nothing then."""
        self.refuse(COMPONENT, why)
        self._left.clear()

    def set(self, ours: str, value: Any, theirs: str) -> None:
        """Set ftkit's key `ours`, which stands for torchtune's key `theirs`."""
        self.findings.keys[ours] = value
        self.findings.counterparts[self.name(theirs)] = ours

    def carry(self, theirs: str, ours: str, kind: Any, default: Any = None) -> None:
        """Move their key's value to ours. With neither a value nor a default, ftkit's own default stays."""
        self.findings.counterparts[self.name(theirs)] = ours
        if (value := self.take(theirs, kind, default)) is not None:
            self.findings.keys[ours] = value

    def ignore(self, *keys: str) -> None:
        """Take keys out, and note that they have no effect."""
        for key in keys:
            if self._left.pop(key, None) is not None:
                self.findings.without_effect.append(self.name(key))

    def ignore_rest(self) -> None:
        self.ignore(*self._left)

    def take_rest(self) -> dict[str, Any]:
        rest, self._left = self._left, {}
        return rest

    def only(self, key: str, allowed: Any, why: str) -> None:
        """Take a key out, and refuse it unless it has the one value that changes nothing."""
        if (value := self._left.pop(key, None)) not in (None, allowed):
            self.refuse(key, f"{value} {why}")

    def differs(self, key: str, how: str) -> None:
        """Note a way in which the converted run differs from torchtune's."""
        if (line := f"{self.name(key)}: {how}") not in self.findings.differences:
            self.findings.differences.append(line)

    def refuse(self, key: str, why: str) -> None:
        self.findings.refusals.append(f"{self.name(key)}: {why}")

    def finish(self) -> None:
        """Refuse the keys that no rule has taken."""
        for key, value in self.take_rest().items():
            if value is None:
                self.findings.without_effect.append(self.name(key))
            else:
                self.refuse(key, "ftkit does not know this key, which may change the result. Remove it if it does not.")
