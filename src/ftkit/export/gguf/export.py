"""`ftkit export --format gguf` and `gguf-adapter`: one GGUF file, with the `Modelfile` that serves it in Ollama."""

import dataclasses
import re
import shlex
import shutil
import tempfile
from pathlib import Path

import torch

from ftkit.checkpoint.fingerprints import weights_checksum
from ftkit.checkpoint.merged.adaptation import read_adaptation
from ftkit.checkpoint.merged.weights import MergedWeights
from ftkit.checkpoint.new_folder import new_folder, refuse_taken
from ftkit.config.schema import Config
from ftkit.config.trained_on import TrainedOn
from ftkit.data.cache import cache_folder, digest
from ftkit.data.tokenizer import load_tokenizer
from ftkit.errors import UserError
from ftkit.evaluate.settings import Settings
from ftkit.export.check.checker import Checker, generates
from ftkit.export.check.comparison import Precision
from ftkit.export.check.servers import llama_server_engine, ollama_engine
from ftkit.export.gguf.llama_cpp import CONVERTER_TYPES, LlamaCpp, check_type
from ftkit.export.gguf.modelfile import MODELFILE, PUBLIC_BASE, Modelfile
from ftkit.export.gguf.prompt_format import PromptFormat
from ftkit.export.low_rank import rank_of, read_factors, write_factors
from ftkit.export.merge import MOST_ROUNDING, check_room, write_merged
from ftkit.export.model_card import Usage, write_card
from ftkit.export.model_files import copy_licence, write_config, write_tokenizer_and_rest
from ftkit.export.stored_layout import StoredLayout
from ftkit.runtime import log
from ftkit.runtime.device import GIB

_DTYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_MERGED = "--format gguf"


class GgufExport:
    """Makes every refusal that needs no conversion. Then one of its two methods writes the new folder `out`."""

    def __init__(self, settings: Settings, out: Path, llama: LlamaCpp, quantize: str | None, check: bool) -> None:
        refuse_taken(out)
        self._kind = check_type(quantize) if quantize is not None else None
        self._settings, self._out, self._llama = settings.with_trained_prompt(), out, llama
        model = settings.config.model
        if load_tokenizer(settings.config) is None:
            raise UserError(f"A GGUF file holds a tokenizer, and neither the adapter nor {model.path} has one.")
        self._adaptation = read_adaptation(settings.folder, model)
        if not generates(self._adaptation.adapted):
            raise UserError("This model generates nothing, and GGUF is for models that do. Use `ftkit merge`.")
        self._checker = Checker(self._settings, self._adaptation, check)
        self._name = re.sub(r"[^a-z0-9]+", "-", out.name.lower()).strip("-")[:60] or "model"  # as Ollama takes it

    def write_model(self) -> list[str]:
        """Write the merged model, and return the commands that serve it."""
        settings, llama, out = self._settings, self._llama, self._out
        if self._kind not in (None, *CONVERTER_TYPES):
            llama.quantiser(self._kind)
        llama.source()
        merged = MergedWeights(self._adaptation, settings.config.model)
        wide = self._unquantised_type(merged)
        kind, size = self._kind or wide, StoredLayout(merged, _DTYPES[wide]).size()
        check_room(out, 2 * size, "The merged model, beside its GGUF file,")
        log.info(f"Merging {settings.folder} into {settings.config.model.path}")
        with new_folder(out) as folder, tempfile.TemporaryDirectory(dir=folder.parent) as temporary:
            file, scratch = folder / f"{self._name}-{kind}.gguf", Path(temporary)
            (model := scratch / "model").mkdir()
            write_merged(model, merged, _DTYPES[wide], settings, load_tokenizer(settings.config))
            prompts = PromptFormat(model, settings)
            modelfile = prompts.modelfile()
            log.info(f"Converting it to GGUF, in {kind}.")
            converted = file if kind in CONVERTER_TYPES else scratch / "unquantised.gguf"
            prompts.convert(llama, converted, kind if kind in CONVERTER_TYPES else wide, self._name)
            shutil.rmtree(model)
            if converted != file:
                llama.quantise(converted, file, kind)
                converted.unlink()
            modelfile.write(folder, f"./{file.name}")
            copy_licence(merged.stored.folder, folder)
            words = ["--model", f"./{file.name}", *prompts.stop_flags()]
            self._write_card(folder, modelfile, words, "GGUF model")
        is_exact = kind == "F32" or (kind == "F16" and self._kind is None)
        return self._check(modelfile, words, None if is_exact else kind)

    def write_adapter(self, base_gguf: Path | None) -> list[str]:
        """Write the adapter alone, and return the commands that serve it on `base_gguf`, or on the converted base."""
        settings, adaptation, kind = self._settings, self._adaptation, self._kind or "F32"
        if kind not in CONVERTER_TYPES:
            raise UserError(f"An adapter's GGUF file takes --quantize {', '.join(CONVERTER_TYPES)}, and not {kind}.")
        factors = read_factors(adaptation, settings.config.model, "llama.cpp", _MERGED)
        ends = ("embedding", "head") if adaptation.adapted.candidates.tied else ()
        for path in (path for path, each in factors.items() if each.kind in ("experts", "conv1d", *ends)):
            raise UserError(f"llama.cpp's converter cannot write an adapter on {path} of this model. Use {_MERGED}.")
        self._llama.source()
        base = MergedWeights(adaptation.undone(), settings.config.model)
        with new_folder(self._out) as folder, tempfile.TemporaryDirectory(dir=folder.parent) as temporary:
            file = folder / f"{self._name}-LoRA-{kind}.gguf"
            (model := Path(temporary, "model")).mkdir()
            write_tokenizer_and_rest(model, base.stored.folder, settings, load_tokenizer(settings.config))
            write_config(model, base, None, dequantised=True)
            prompts = PromptFormat(model, settings)
            (adapter := Path(temporary, "adapter")).mkdir()
            candidates = adaptation.adapted.candidates
            of_text = {
                path: each for path, each in factors.items() if path not in (*candidates.vision, *candidates.projector)
            }
            write_factors(adapter, of_text, rank_of(factors), None)
            log.info(f"Converting {settings.folder} to GGUF, in {kind}.")
            self._llama.convert_adapter(adapter, model, file, kind)
            base_file = base_gguf or self._converted_base(base, prompts.adds_start)
            modelfile = prompts.modelfile()
            modelfile.write(folder, str(base_file), f"./{file.name}")
            copy_licence(base.stored.folder, folder)
            words = ["--model", str(base_file), "--lora", f"./{file.name}", *prompts.adapter_flags(folder)]
            self._write_card(folder, modelfile, words, "LoRA adapter in GGUF", base_file)
        return self._check(modelfile, words, kind if kind != "F32" else "the base model's file" if base_gguf else None)

    def _write_card(
        self, folder: Path, modelfile: Modelfile, words: list[str], title: str, base: Path | None = None
    ) -> None:
        """`words` are llama-server's, run in `folder`. `base` is the file that an adapter is served on."""
        limits = modelfile.limits()
        if self._adaptation.base.candidates.towers:
            limits.append("The GGUF file holds the language model alone, and takes no images.")
            log.info(limits[-1])
        public = self._commands([PUBLIC_BASE if base and word == str(base) else word for word in words], MODELFILE)
        notes = [f"{PUBLIC_BASE} is the base model in GGUF, which is not included."] if base else []
        relation = "adapter" if base else "finetune"
        write_card(folder, self._settings, Usage(title, relation, "sh", "\n".join(public), limits + notes, "gguf"))

    def _check(self, modelfile: Modelfile, words: list[str], loss: str | None) -> list[str]:
        """Check the finished folder, and return the commands that serve it."""
        out = self._out
        server = llama_server_engine(self._llama.program("llama-server"), words, out)
        self._checker.run(out, [server, ollama_engine(out, modelfile)], Precision(loss))
        log.info(f"The export is in {out}. Serve it with one of these:")
        placed = [str(out / word) if word.startswith("./") and (out / word).is_file() else word for word in words]
        return self._commands(placed, str(out / MODELFILE))

    def _commands(self, words: list[str], modelfile: str) -> list[str]:
        return [shlex.join(["llama-server", *words]), shlex.join(["ollama", "create", self._name, "--file", modelfile])]

    def _unquantised_type(self, merged: MergedWeights) -> str:
        """Return the type in which the weights are merged. F16 keeps three more bits of the update than BF16."""
        if self._kind in _DTYPES:
            return self._kind
        if merged.adaptation.base.config.dtype == torch.float32:
            return "F32"
        if merged.rounding(lambda _: torch.float16) > MOST_ROUNDING:
            log.info("Merging in float32, since 16 bits would round away much of the adapter's update.")
            return "F32"
        return "F16"

    def _converted_base(self, base: MergedWeights, adds_start: bool) -> Path:
        """Return the base model in GGUF, as it was trained on. It is converted once, for all of its adapters."""
        model, source = self._settings.config.model, base.stored.folder
        texts = {file.name: digest(file.read_text("utf-8", "replace")) for file in sorted(source.glob("*.json"))}
        identity = [weights_checksum(source), texts, model.quantization, adds_start, str(self._llama.source())]
        file = cache_folder().absolute() / "gguf" / digest(identity) / "base.gguf"
        if not file.is_file():
            log.info(f"Converting the base model {model.path} to GGUF. --base-gguf would name a file of your own.")
            kind = "F32" if base.adaptation.base.config.dtype == torch.float32 else "F16"
            check_room(file.parent, 2 * StoredLayout(base, _DTYPES[kind]).size(), "The base model's conversion")
            plain = Settings(source, dataclasses.replace(Config(), model=model), {}, TrainedOn(has_chats=False))
            with new_folder(file.parent) as folder, tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
                write_merged(Path(scratch), base, _DTYPES[kind], plain, load_tokenizer(plain.config))
                PromptFormat(Path(scratch), plain, adds_start).convert(self._llama, folder / file.name, kind, "base")
        log.info(f"The adapter is served on {file} ({file.stat().st_size / GIB:.2f} GiB).")
        return file
