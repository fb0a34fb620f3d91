"""The `lora` keys."""

from dataclasses import dataclass

from ftkit.config.fields import key


@dataclass(frozen=True)
class LoraConfig:
    rank: int = key(16, "Rank of each adapter", at_least=1)
    alpha: float = key(32.0, "An adapter's output is scaled by alpha / rank", above=0)
    dropout: float = key(0.0, "Dropout on an adapter's input", at_least=0, below=1)
    target_modules: str | tuple[str, ...] = key(
        "all-linear", "As in PEFT: a list of names or one regular expression. `all-linear` is attention and MLPs"
    )
    experts: bool = key(True, "Also adapt routed experts")
    use_rslora: bool = key(False, "Scale by alpha / sqrt(rank)")
    init_from: str | None = key(None, "Start from this adapter folder, checkpoint or run")
