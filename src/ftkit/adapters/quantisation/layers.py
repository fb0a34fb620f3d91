"""Which of a model's matrices a run holds quantised, and in which format."""

from collections.abc import Iterable, Sequence

from ftkit.adapters.quantisation.config import Quantisation
from ftkit.adapters.quantisation.formats import NF4, Format
from ftkit.adapters.targets import Candidates, Targets, quantised_layers


def matrix_names(found: Candidates, layers: Iterable[str]) -> list[str]:
    """Return the names that the matrices of these linear layers and expert banks have in the transformers model."""
    banks = set(found.experts)
    return [f"{path}.{leaf}" for path in layers for leaf in (found.expert_matrices if path in banks else ("weight",))]


def quantised_names(found: Candidates, modules_to_save: Sequence[str] = ()) -> list[str]:
    """Return the names of the parameters that `model.quantization=nf4` quantises as it loads them."""
    return matrix_names(found, quantised_layers(found, modules_to_save))


def quantisable_layers(found: Candidates) -> tuple[str, ...]:
    """Return the layers that can stay quantised. Any others, such as a vision tower's, are dequantised on loading."""
    mixer_outputs = (path for path, _ in found.refused if path.endswith(".out_proj"))
    return (*found.language, *mixer_outputs, *found.experts)


def held_formats(found: Candidates, targets: Targets) -> dict[str, Format]:
    """Return the format of each matrix that stays quantised during the run, by its name in the transformers model."""
    stored = {} if found.quantisation is None or targets.dequantises else found.quantisation.formats
    frozen = (path for path in quantisable_layers(found) if not targets.trains_whole(path))
    as_stored = {name: stored[name] for name in matrix_names(found, frozen) if name in stored}
    return as_stored | dict.fromkeys(matrix_names(found, targets.quantised), NF4)


def how_it_is_held(stored: Quantisation, targets: Targets, obstacle: str | None) -> tuple[str, str]:
    """Say in what form a run holds an already quantised checkpoint's matrices, and why."""
    if targets.dequantises:
        return "dequantised", obstacle or "as asked"
    if targets.quantised:
        return "NF4", f"model.quantization=nf4 rounds the {stored.name} weights a second time; null would keep them"
    return stored.name, "as they are stored; each matrix is dequantised for its matmul"
