"""`RewardModel`: a trained reward model on one device, called on prompts and completions."""

import copy
import dataclasses
import os
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import peft
import torch
import transformers

from ftkit.checkpoint.merged.adaptation import read_adaptation
from ftkit.checkpoint.merged.change import Change
from ftkit.checkpoint.merged.weights import MergedWeights
from ftkit.checkpoint.peft_loading import attach_adapter
from ftkit.config.adapter_defaults import find_adapter
from ftkit.config.compose import compose
from ftkit.config.head import read_head
from ftkit.config.interpolation import escape
from ftkit.config.trained_on import read_trained_on
from ftkit.data.chat.examples import ChatEncoder, says_nothing
from ftkit.data.chat.messages import make_chat, read_messages, text_of
from ftkit.data.encoding.text_encoder import TextEncoder
from ftkit.data.images.processor import Processor
from ftkit.data.model_limits import read_limits
from ftkit.data.rows import BadRow
from ftkit.data.sources.source import training_sources
from ftkit.data.tokenizer import load_tokenizer
from ftkit.errors import UserError
from ftkit.models.description import ModelDescription
from ftkit.runtime.device import has_fast_bfloat16
from ftkit.scorers.questions import Question
from ftkit.scorers.scorer import Answer, Score, Scorer, completion_of, prompt_of

Text = str | Sequence[Mapping[str, Any]]  # a text, or chat messages

_BATCH_TOKENS = 8192  # with padding
_EAGER_ONLY = {"softcap", "sinks"}  # the features of attention that transformers' other kernels leave out


class RewardModel:
    """Scores completions with the adapter that `recipe=lora_reward_distributed` has trained.

    `adapter` is an adapter's folder, a checkpoint, or a run's folder, which stands for its `best/` if it has one. The
    whole model is loaded onto `device` when it first scores, by default the current accelerator or else the CPU.
    """

    def __init__(self, adapter: str | os.PathLike[str], device: str | torch.device | None = None) -> None:
        best = Path(adapter).expanduser() / "best"
        self.folder = find_adapter(str(best if best.is_dir() else adapter)).absolute()
        head = read_head(self.folder)
        if head is None or len(head.labels) != 1:
            raise UserError(
                f"The adapter in {adapter} is no reward model. Train one with recipe=lora_reward_distributed."
            )
        self.device = torch.device(device or torch.accelerator.current_accelerator(check_available=True) or "cpu")
        self._config = compose([f"lora.init_from={escape(str(self.folder))}"]).config
        self._trained_on = read_trained_on(self.folder)[0]
        self.tokenizer: Any = load_tokenizer(self._config)
        if self.tokenizer is None:
            raise UserError(f"The reward model in {adapter} has no tokenizer, so it cannot read a text.")
        self._limits = read_limits(self._config, self.tokenizer)
        self._source = training_sources(self._config.dataset, self._limits.longest)[0]
        prompts = {each.system_prompt for each in self._trained_on.sets}
        if len(prompts) == 1:  # also one that was no key, but opened every chat
            self._source = dataclasses.replace(self._source, system_prompt=prompts.pop())
        self._text = TextEncoder(self.tokenizer, self._config.dataset.added_tokens)
        processor = Processor(self._config, self.tokenizer)
        self._chats = ChatEncoder(self._source, self.tokenizer, self._text, processor, pairs=True)

    def __call__(self, prompts: Sequence[Text], completions: Sequence[Text], **_: Any) -> list[float]:
        """Return the reward of each completion of its prompt. It can be called as one of TRL's reward functions."""
        if isinstance(prompts, str) or isinstance(completions, str) or len(prompts) != len(completions):
            raise UserError("A reward model takes a list of prompts, and a list with one completion for each.")
        return self.score_tokens([self.encode(*each) for each in zip(prompts, completions, strict=True)])

    def encode(self, prompt: Text, completion: Text, tools: Any = None) -> np.ndarray:
        """Return the tokens that training would have made of this prompt and answer, as one side of a pair.

        An answer that training would have refused goes between the template's tokens as it is.
        """
        try:
            asked, answer = _messages(prompt, "user"), _messages(completion, "assistant")
            if not self.tokenizer.chat_template:  # it was trained on bare texts
                texts = ("\n\n".join(map(text_of, messages)) for messages in (asked, answer))
                ids = self._text.encode_continuation(next(texts), next(texts), train_prompt=False)[0]
            else:
                if self._source.system_prompt and not (asked and asked[0]["role"] in ("system", "developer")):
                    asked = [{"role": "system", "content": self._source.system_prompt}, *asked]
                chat = make_chat(asked + answer, len(asked), tools, None)
                if chat.images:
                    raise BadRow("it takes no images.")
                chat.trained = [index for index in chat.trained if not says_nothing(chat.messages[index])]
                try:
                    ids = self._chats.examples(chat, [], set())[0].input_ids
                except BadRow:  # a model samples anything, such as tags around which a template would drop text
                    ids = self._chats.with_answer_verbatim(chat)
        except BadRow as fault:
            raise UserError(f"The reward model in {self.folder} cannot read a completion: {fault}") from None
        if self._limits.learned_positions and len(ids) > self._limits.longest:
            raise UserError(
                f"A prompt and its completion have {len(ids):,} tokens, and the reward model in {self.folder} takes "
                f"{self._limits.longest:,}. Shorten them."
            )
        return ids

    @torch.no_grad()
    def score_tokens(self, sequences: Sequence[np.ndarray]) -> list[float]:
        """Return the reward of each sequence of token ids. Those of like length run together."""
        rewards, left = [0.0] * len(sequences), sorted(range(len(sequences)), key=lambda place: -len(sequences[place]))
        while left:
            count = max(1, _BATCH_TOKENS // len(sequences[left[0]]))
            places, left = left[:count], left[count:]
            for place, reward in zip(places, self._score_batch([sequences[each] for each in places]), strict=True):
                rewards[place] = reward
        return rewards

    def _score_batch(self, sequences: list[np.ndarray]) -> list[float]:
        """Run sequences with padding on the right. A decoder finds the last token of each by the padding token."""
        config = self._model.config.get_text_config()
        own_padding = padding = config.pad_token_id
        if padding is None:
            padding = min(set(range(len(sequences) + 1)) - {int(each[-1]) for each in sequences})
        ids = torch.full((len(sequences), len(sequences[0])), padding)
        for row, sequence in zip(ids, sequences, strict=True):
            row[: len(sequence)] = torch.tensor(sequence)
        mask = torch.arange(ids.shape[1]) < torch.tensor(list(map(len, sequences)))[:, None]
        config.pad_token_id = padding
        try:
            logits = self._model(input_ids=ids.to(self.device), attention_mask=mask.long().to(self.device)).logits
        finally:
            config.pad_token_id = own_padding
        return list(logits[:, 0].float().tolist())

    def memory(self, sequences: int, longest: int, fast_bfloat16: bool) -> int:
        """Estimate the bytes that it takes on a device to score `sequences` of `longest` tokens. No weight is read."""
        description, adapter_parameters = self._sizes
        sizes, is_eager = description.sizes, bool(description.attention_features & _EAGER_ONLY)
        # A token's activations, in float32 like PEFT's adapters: the inputs and outputs of one block's matrices, and
        # its row of the attention mask, or else of each head's scores and probabilities.
        of_a_token = sizes.projection_widths // sizes.layers + longest * (2 * sizes.heads if is_eager else 1)
        tokens = max(longest, min(_BATCH_TOKENS, sequences * longest))
        return self._dtype(fast_bfloat16).itemsize * sizes.parameters + 4 * (adapter_parameters + tokens * of_a_token)

    @cached_property
    def _sizes(self) -> tuple[ModelDescription, int]:
        """The model's description, and the number of the adapter's parameters."""
        attached = attach_adapter(self.folder, self._config.model)
        return attached.adapted, sum(each.numel() for each in attached.values.values())

    def _dtype(self, fast_bfloat16: bool) -> torch.dtype:
        return torch.bfloat16 if fast_bfloat16 and self._trained_on.dtype == "bfloat16" else torch.float32

    @cached_property
    def _model(self) -> Any:
        """The base as it was trained on, NF4's rounding included, with the adapter beside its weights."""
        adaptation = read_adaptation(self.folder, self._config.model)
        whole = {name: Change(whole=each.whole) for name, each in adaptation.changes.items() if each.whole is not None}
        weights = MergedWeights(dataclasses.replace(adaptation, changes=whole), self._config.model)
        dtype, description = self._dtype(has_fast_bfloat16(self.device)), adaptation.adapted
        values = {
            name: weights.rounded(name, dtype) if len(shape) > 1 else weights.read(name, ())
            for name, shape in weights.shapes.items()
            if name in weights
        }
        config = copy.deepcopy(description.config)
        config.get_text_config().use_cache = False
        showed_progress = transformers.logging.is_progress_bar_enabled()
        transformers.logging.disable_progress_bar()
        try:
            base = description.model_class.from_pretrained(
                None,
                config=config,
                state_dict=values,
                dtype=dtype,
                device_map={"": self.device},
                use_kernels=False,  # on a GPU, transformers would fetch code from the hub
                attn_implementation="eager" if description.attention_features & _EAGER_ONLY else None,
            )
        finally:
            if showed_progress:
                transformers.logging.enable_progress_bar()
        with torch.random.fork_rng(devices=[]):  # PEFT draws first values that it then overwrites
            return peft.PeftModel.from_pretrained(base, self.folder, torch_device=str(self.device)).eval()


def _messages(given: Text, role: str) -> list[dict[str, Any]]:
    if isinstance(given, str):
        return [{"role": role, "content": given}]
    return read_messages([dict(each) for each in given], "the prompt" if role == "user" else "the completion")


class RewardModelScorer(Scorer):
    """A reward model as one of `grpo.rewards`."""

    def __init__(self, name: str, model: RewardModel) -> None:
        self.name, self.model = name, model

    def on(self, device: torch.device) -> "RewardModelScorer":
        """Return a copy that reads the weights onto `device`. They are freed with it."""
        model = copy.copy(self.model)
        model.device = device
        return RewardModelScorer(self.name, model)

    def check(self, questions: Sequence[Question]) -> None:
        for question in (each for each in questions if each.stop is None or each.images):
            cause = "has an image" if question.images else "has no tokenizer to turn its answers into text"
            raise UserError(f"A reward model reads text, and {question.origin} {cause}.")
        for question in questions:
            self._encode(Answer(question, [], text="Yes."))

    def __call__(self, answers: Sequence[Answer], extras: Mapping[str, Any] | None = None) -> list[Score]:
        rewards = self.model.score_tokens(list(map(self._encode, answers)))
        for answer in (answer for answer, reward in zip(answers, rewards, strict=True) if not np.isfinite(reward)):
            raise UserError(f"{answer.question.origin}: the reward of the model in {self.model.folder} is not finite.")
        return list(rewards)

    def _encode(self, answer: Answer) -> np.ndarray:
        row = answer.question.row
        try:
            return self.model.encode(prompt_of(answer), completion_of(answer), row and row.tools)
        except UserError as error:
            raise UserError(f"{answer.question.origin}: {error}") from error
