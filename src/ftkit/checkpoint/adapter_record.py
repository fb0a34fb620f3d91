"""What an adapter records of its training, beside its weights: the base model, the dtype and the prompt."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor

from ftkit.adapters.quantisation.layers import quantised_names
from ftkit.checkpoint.stored_weights import StoredWeights
from ftkit.config.adapter_defaults import SAVED_DATASET_KEYS, SAVED_MODEL_KEYS
from ftkit.config.head import Head
from ftkit.config.schema import Config
from ftkit.config.trained_on import TrainedSet, sets_of
from ftkit.data.prepare import Data
from ftkit.plan.plan import Plan
from ftkit.runtime.hub import model_commit


@dataclass
class AdapterRecord:
    """The facts that are saved beside an adapter. A run fills them in as it loads its data and its weights."""

    sets: tuple[TrainedSet, ...] = ()
    data_checksum: str | None = None
    has_chats: bool = True
    commit: str | None = None  # of the base model on the hub
    weights_checksum: str | None = None
    dtype: str = "float32"
    stored_dtype: str = "float32"  # of the base model's files
    quantised: tuple[str, ...] = ()  # the names of the parameters that were quantised to NF4 on loading
    stored_format: str | None = None  # the kind of `Format` of a base model that is already quantised
    vocabulary: int | None = None  # the rows that the tables need, where the base model has another number
    head: Head | None = None  # of a classifier or a reward model
    bias: str = "none"  # PEFT's option, as the first adapter had it
    # The first adapter's resized tables and trained biases, by the model's names. They are saved again as they were.
    frozen: Mapping[str, Tensor] = field(default_factory=dict)

    def note_data(self, config: Config, data: Data) -> None:
        """Record each training set. A system prompt counts as its examples had it, whether from a key or the rows."""
        manifests = [store.manifest for _, store in data.summary.sets]
        pairs = list(zip(sets_of(config.dataset), manifests, strict=False))
        # Beside chats, a set of plain text is left out: it has no prompt, and would make theirs ambiguous.
        sets = []
        for keys, manifest in [pair for pair in pairs if pair[1].has_chats] or pairs:
            if not manifest.has_chats:
                keys = dataclasses.replace(keys, system_prompt=None, chat_template_kwargs={})
            elif len(manifest.system_prompts) == 1 and manifest.rows > 1:
                keys = dataclasses.replace(keys, system_prompt=manifest.system_prompts[0])
            sets.append(keys)
        self.sets, self.data_checksum = tuple(sets), data.train.fingerprint
        self.head = data.head
        # Rows of tokens may be chats that the user has rendered.
        self.has_chats = any(own.has_chats or (own.has_token_rows and not data.head) for _, own in pairs)

    def note_base(self, config: Config, weights: StoredWeights, checksum: str, plan: Plan) -> None:
        """Record which weights the run trains on, and in what dtype and format it holds them."""
        model, targets = weights.description, plan.targets
        self.commit, self.weights_checksum = model_commit(config.model), checksum
        self.dtype, self.frozen = str(plan.dtype).removeprefix("torch."), weights.replaced
        stored = model.candidates.quantisation
        self.stored_format = stored.format.kind if stored else None
        self.stored_dtype = self.stored_format or str(model.config.dtype).removeprefix("torch.")
        self.quantised = tuple(quantised_names(model.candidates, targets.saved) if targets.quantised else ())
        rows = max([model.sizes.vocabulary, *(token + 1 for token in targets.tokens)])
        self.vocabulary = None if rows == (model.stored_vocabulary or model.sizes.vocabulary) else rows

    def as_settings(self, config: Config) -> dict[str, Any]:
        """Return the content of `ftkit.yaml`."""
        dataset = {name: getattr(config.dataset, name) for name in SAVED_DATASET_KEYS}
        for name in ("system_prompt", "chat_template_kwargs"):  # a mix may give the same to each of its sets
            first, *others = (getattr(each, name) for each in sets_of(config.dataset))
            dataset[name] = first if others.count(first) == len(others) else dataset[name]
        sets = [dataclasses.asdict(each) for each in self.sets or sets_of(config.dataset)]
        return {
            "recipe": Path(config.recipe).name,
            "base": {"commit": self.commit, "checksum": self.weights_checksum},
            "model": {name: getattr(config.model, name) for name in SAVED_MODEL_KEYS},
            "lora": {"ensure_weight_tying": config.lora.ensure_weight_tying},
            "dataset": dataset,
            **({} if self.head is None else {"head": self.head.as_record()}),
            "trained_on": {
                "dtype": self.dtype,
                "checksum": self.data_checksum,
                "has_chats": self.has_chats,
                "sets": sets,
            },
        }
