"""The files that a qualification writes. They are brought up to date as each check ends."""

import json
from collections import Counter
from dataclasses import asdict, dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Literal

Status = Literal["pass", "fail", "skip"]
_LONGEST_LOG = 100_000  # characters of one check's output


@dataclass(frozen=True)
class Result:
    name: str
    status: Status
    seconds: float
    detail: str  # its first line stands alone
    ended: str = field(default_factory=lambda: datetime.now(UTC).isoformat(timespec="seconds"))

    @property
    def headline(self) -> str:
        return self.detail.partition("\n")[0]


class Results:
    """`results.jsonl`, `summary.md` and `log.txt` in `folder`. A check that runs again replaces its earlier result."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.folder, file = folder, folder / "results.jsonl"
        lines = file.read_text(encoding="utf-8").splitlines() if file.exists() else []
        self.by_name = {result.name: result for result in (Result(**json.loads(line)) for line in lines)}
        self.new: list[Result] = []

    def record(self, result: Result, output: str = "") -> None:
        self.by_name.pop(result.name, None)
        self.by_name[result.name] = result
        self.new.append(result)
        self._replace("results.jsonl", "".join(json.dumps(asdict(each)) + "\n" for each in self.by_name.values()))
        self._replace("summary.md", self._summary())
        self.log(f"{result.name}: {result.status}, {result.headline}\n{output[-_LONGEST_LOG:]}")
        print(f"{result.status}  {result.seconds:4.0f} s  {result.name}: {result.headline[:200]}", flush=True)

    def log(self, text: str) -> None:
        with open(self.folder / "log.txt", "a", encoding="utf-8") as file:
            file.write(f"==== {text.rstrip()}\n")

    def _replace(self, name: str, text: str) -> None:
        """The file is whole at every moment, so that a kill loses no earlier result."""
        partial = self.folder / f".{name}.partial"
        partial.write_text(text, encoding="utf-8")
        partial.replace(self.folder / name)

    def _summary(self) -> str:
        """The failures, then the checks that have more to say than a line, such as the benchmarks."""
        results = list(self.by_name.values())
        shown = [each for each in results if each.status == "fail"]
        shown += [each for each in results if each.status == "pass" and each.detail != each.headline]
        sections = [f"## {each.name}: {each.status}\n\n{each.detail}" for each in shown]
        return "\n\n".join([f"# {tally(results)}", *sections]) + "\n"


def tally(results: list[Result]) -> str:
    counts = Counter(result.status for result in results)
    return f"{counts['pass']} passed, {counts['fail']} failed, {counts['skip']} skipped"
