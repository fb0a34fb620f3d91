"""What `quantization_config` in a model's `config.json` says, and the refusal of formats that ftkit does not read."""

import dataclasses
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from ftkit.adapters.quantisation.formats import BITSANDBYTES_KINDS, MXFP4, NF4, Format
from ftkit.errors import UserError

SUPPORTED = "block-scaled FP8, bitsandbytes 4-bit and MXFP4"
_SKIP_LISTS = ("modules_to_not_convert", "ignored_layers", "llm_int8_skip_modules")
_WRAPPERS = re.compile(r"^((model|language_model|backbone)(\.|$))+")  # these differ between versions of transformers


@dataclass(frozen=True)
class Quantisation:
    """How a checkpoint is quantised."""

    format: Format  # as the config states it
    skipped: frozenset[str] = frozenset()  # starts and ends of the paths of the modules that are not quantised
    # By parameter name. Planning has only the config's word for these, and loading replaces them with the files'.
    formats: Mapping[str, Format] = field(default_factory=dict)

    @property
    def name(self) -> str:
        kind = self.format.kind.upper()
        return f"bitsandbytes {kind}" if self.format.is_bitsandbytes else kind

    def expecting(self, linears: Iterable[str], expert_matrices: Iterable[str], unfused: bool) -> "Quantisation":
        """Fill in `formats` for these parameters, as the config describes them.

        bitsandbytes takes only linear layers. `unfused` says that transformers makes this model's experts into such.
        """
        names = [] if self.format.kind == "mxfp4" else list(linears)
        names += expert_matrices if unfused or not self.format.is_bitsandbytes else ()
        return dataclasses.replace(self, formats={name: self.format for name in names if not self._skips(name)})

    def _skips(self, name: str) -> bool:
        """Apply transformers' rule to a parameter: an entry is the start or the end of its module's path."""
        module = _WRAPPERS.sub("", name.rpartition(".")[0])
        for steps in (module.split("."), re.sub(r"\b\d+\b", "*", module).split(".")):
            ends = (part for cut in range(len(steps)) for part in (steps[: cut + 1], steps[cut:]))
            if not self.skipped.isdisjoint(map(".".join, ends)):
                return True
        return False


def read_quantisation(config: Mapping[str, Any], shown: str) -> Quantisation | None:
    """Read the content of a `config.json`. `shown` is the model's path, for the refusal of other formats."""
    options = config.get("quantization_config") or (config.get("text_config") or {}).get("quantization_config")
    if not options and not config.get("quantization"):
        return None
    options = options or {}
    if (format := _format(options)) is None:
        name = "MLX" if "quantization" in config and "quant_method" not in options else _name(options)
        raise unsupported(f"model.path={shown} is quantised with {name}")
    skipped = (str(path) for key in _SKIP_LISTS for path in options.get(key) or ())
    return Quantisation(format, frozenset(_WRAPPERS.sub("", path) or path for path in skipped))


def unsupported(finding: str) -> UserError:
    return UserError(f"{finding}. ftkit trains on {SUPPORTED}. Use such a release, or the unquantised one.")


def _format(options: Mapping[str, Any]) -> Format | None:
    """Return the format that a `quantization_config` describes, or None if ftkit cannot read it."""
    method = options.get("quant_method")
    if options.get("load_in_4bit") or options.get("_load_in_4bit"):
        kind = options.get("bnb_4bit_quant_type", "fp4")
        return dataclasses.replace(NF4, kind=kind) if kind in BITSANDBYTES_KINDS else None
    if method == "mxfp4":
        return MXFP4
    if method in ("fp8", "mxfp8") and options.get("expert_dtype", "fp8") == "fp8":
        block = options.get("weight_block_size") or ((1, 32) if method == "mxfp8" else (128, 128))
        if len(block) != 2 or not all(type(side) is int and side > 0 for side in block):
            raise ValueError(f"weight_block_size is {block}, and not two positive integers")
        return Format(method, (block[0], block[1]))
    return None


def _name(options: Mapping[str, Any]) -> str:
    """Name an unsupported format for the user."""
    method = options.get("quant_method") or "a method that its config does not name"
    if options.get("load_in_8bit") or options.get("_load_in_8bit"):
        return "bitsandbytes 8-bit (LLM.int8)"
    if method == "fp8":
        return f"fp8, with experts in {options['expert_dtype']}"
    variant = options.get("quant_algo") or options.get("format") or options.get("bnb_4bit_quant_type")
    return f"{method} ({variant})" if variant else str(method)
