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
from ftkit.export.check.engine import LIKELIEST, Ask, Engine, EngineFailed, Probe, Reply, first_line
from ftkit.generation.stopping import end_of_turn, end_tokens
from ftkit.models.description import ModelDescription
from ftkit.runtime.device import choose_device, has_fast_bfloat16


def transformers_engine(folder: Path, description: ModelDescription, device: Any) -> Engine:
    """It loads the folder as a user would. The weights are loaded only for a probe that has an answer to compare."""

    @contextlib.contextmanager
    def start(_tokenizer: Any) -> Iterator[Ask]:
        with LoadedModel.open(folder, description, device) as loaded:
            yield loaded.ask

    return Engine("transformers", start)


class LoadedModel:
    """A merged model's folder, as plain transformers reads it."""

    @classmethod
    @contextlib.contextmanager
    def open(cls, folder: Path, description: ModelDescription, device: Any) -> Iterator["LoadedModel"]:
        """Turn what transformers raises within the block into `EngineFailed`."""
        try:
            yield cls(folder, description, choose_device(device, 0, 1))
        except (RuntimeError, ValueError, OSError, MemoryError) as error:
            raise EngineFailed(first_line(error)) from error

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
        options |= {"return_dict_in_generate": True, "output_logits": True}
        if closing := end_of_turn(self._tokenizer, {})[1]:
            options |= {"stop_strings": closing, "tokenizer": self._tokenizer}
        with _quiet():
            output = model.generate(
                ids, attention_mask=torch.ones_like(ids), max_new_tokens=probe.max_new_tokens, **options
            )
        answer = output.sequences[0, len(tokens) :].tolist()
        stopped = len(answer) < probe.max_new_tokens or answer[-1] in end_tokens(self._folder)
        tops = (logits[0].float().log_softmax(0).topk(min(LIKELIEST, logits.shape[1])) for logits in output.logits)
        likeliest = [dict(zip(top.indices.tolist(), top.values.tolist(), strict=True)) for top in tops]
        return Reply(tokens, answer, stopped, likeliest=likeliest)

    @torch.no_grad()
    def classify(self, probe: Probe) -> tuple[list[int], torch.Tensor]:
        """Return the tokens of a text or of a whole chat, and the head's logits [outputs]."""
        tokens = self._tokenizer.encode(probe.prompt) if isinstance(probe.prompt, str) else self._chat(probe, ask=False)
        ids = torch.tensor([tokens], device=self._device)
        return tokens, self._load()(input_ids=ids, attention_mask=torch.ones_like(ids)).logits[0].float().cpu()

    def _encode(self, probe: Probe) -> list[int]:
        if isinstance(probe.prompt, str):
            return list(TextEncoder(self._tokenizer, ()).encode_opening(probe.prompt).tolist())
        return self._chat(probe, ask=True)

    def _chat(self, probe: Probe, ask: bool) -> list[int]:
        assert not isinstance(probe.prompt, str)
        try:
            text = Template(self._tokenizer, probe.switches).render(probe.prompt, probe.tools, ask=ask)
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
