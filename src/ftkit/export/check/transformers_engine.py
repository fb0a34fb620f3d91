"""Plain transformers as the engine that a merged model is checked in."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers

from ftkit.data.chat.template import Template
from ftkit.data.encoding.text_encoder import TextEncoder
from ftkit.data.rows import BadRow
from ftkit.export.check.engine import Ask, Engine, EngineFailed, Probe, Reply
from ftkit.generation.stopping import end_of_turn, end_tokens
from ftkit.models.description import ModelDescription
from ftkit.runtime.device import choose_device, has_fast_bfloat16


def transformers_engine(folder: Path, description: ModelDescription, device: Any) -> Engine:
    """It loads the folder as a user would. The weights are loaded only for a probe that has an answer to compare."""

    @contextlib.contextmanager
    def start(_tokenizer: Any) -> Iterator[Ask]:
        try:
            yield _Loaded(folder, description, choose_device(device, 0, 1)).ask
        except (RuntimeError, ValueError, OSError) as error:  # such as a lack of memory
            raise EngineFailed(str(error).strip().partition("\n")[0]) from error

    return Engine("transformers", start)


class _Loaded:
    def __init__(self, folder: Path, description: ModelDescription, device: torch.device) -> None:
        self._folder, self._description, self._device = folder, description, device
        self._tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        self._model: Any = None

    def ask(self, probe: Probe) -> Reply:
        tokens = self._encode(probe)
        if probe.forced is not None:  # `generate` stops at the tokens that the configs list
            stops = probe.forced in end_tokens(self._folder)
            return Reply(tokens, [probe.forced] * (1 if stops else 2), stops)
        if probe.answer is None:
            return Reply(tokens, None)
        model, ids = self._load(), torch.tensor([tokens], device=self._device)
        options: dict[str, Any] = {"do_sample": False, "num_beams": 1, "repetition_penalty": 1.0}
        if closing := end_of_turn(self._tokenizer, {})[1]:
            options |= {"stop_strings": closing, "tokenizer": self._tokenizer}
        with _quiet():
            output = model.generate(
                ids, attention_mask=torch.ones_like(ids), max_new_tokens=probe.max_new_tokens, **options
            )
        answer = output[0, len(tokens) :].tolist()
        return Reply(tokens, answer, len(answer) < probe.max_new_tokens or answer[-1] in end_tokens(self._folder))

    def _encode(self, probe: Probe) -> list[int]:
        if isinstance(probe.prompt, str):
            return list(TextEncoder(self._tokenizer, ()).encode_opening(probe.prompt).tolist())
        try:
            text = Template(self._tokenizer, probe.switches).render(probe.prompt, probe.tools, ask=True)
        except BadRow as fault:
            raise EngineFailed(f"{probe.where}: {fault}") from fault
        return list(self._tokenizer(text, add_special_tokens=False)["input_ids"])

    def _load(self) -> Any:
        if self._model is None:
            # transformers' other kernels leave these features out.
            eager = self._description.attention_features & {"softcap", "sinks"}
            with _quiet():
                self._model = self._description.model_class.from_pretrained(
                    self._folder,
                    dtype="auto" if has_fast_bfloat16(self._device) else torch.float32,
                    device_map={"": self._device},
                    attn_implementation="eager" if eager else None,
                    use_kernels=False,  # on a GPU, transformers would fetch code from the hub
                )
        return self._model


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """Hide transformers' progress bars, and its remarks on sampling options that greedy decoding leaves unused."""
    logging = transformers.logging
    level, showed_progress = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(level)
        if showed_progress:
            logging.enable_progress_bar()
