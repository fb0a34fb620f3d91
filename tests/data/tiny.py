"""Tiny tokenizers, small files and a short way through the pipeline, for the data tests."""

import importlib.util
import json
from itertools import pairwise
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from ftkit.config.dataset import DatasetConfig
from ftkit.config.decode import decode
from ftkit.config.schema import Config, ModelConfig
from ftkit.data.example import IGNORED
from ftkit.data.prepare import prepare_data

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
TRL_TEMPLATES = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
VOCABULARY = 260


def trl_template(name):
    return (TRL_TEMPLATES / f"{name}.jinja").read_text(encoding="utf-8")


def byte_tokenizer(template=CHATML, adds_start=False, **tokens):
    """One token a byte, so that any text survives decoding and a span's every character shows."""
    special = ["<s>", "</s>", "<|im_start|>", "<|im_end|>"]
    vocabulary = {token: index for index, token in enumerate(special + sorted(pre_tokenizers.ByteLevel.alphabet()))}
    backend = Tokenizer(models.BPE(vocabulary, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(special)
    if adds_start:
        backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    named = {"bos_token": "<s>", "eos_token": "</s>"} | tokens
    return PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=template, **named)


def write_model(folder, tokenizer=None, **config):
    folder.mkdir(exist_ok=True)
    usual = {"model_type": "llama", "vocab_size": VOCABULARY, "max_position_embeddings": 8192, "rope_theta": 1e4}
    (folder / "config.json").write_text(json.dumps(config or usual))
    if tokenizer is not None:
        tokenizer.save_pretrained(folder)
    return folder


def user(content, **more):
    return {"role": "user", "content": content, **more}


def assistant(content, **more):
    return {"role": "assistant", "content": content, **more}


def chat(*texts):
    return {"messages": [(assistant if index % 2 else user)(text) for index, text in enumerate(texts)]}


def turn(question, answer):
    """How `Pipeline.shown` shows one ChatML exchange."""
    return f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n⟦{answer}<|im_end|>⟧\n"


class Pipeline:
    def __init__(self, folder):
        self.folder, self.model, self.tokenizer = folder, write_model(folder / "model"), byte_tokenizer()

    def write(self, content, name="data.jsonl"):
        """Rows as JSON Lines; text and bytes as they are."""
        if isinstance(content, list):
            content = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in content)
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return str(path)

    def config(self, seed=0, **keys):
        return Config(model=ModelConfig(path=str(self.model)), dataset=decode(DatasetConfig, keys), seed=seed)

    def prepare(self, content=None, file="data.jsonl", pairs=False, masked=False, **keys):
        if content is not None:
            keys["path"] = self.write(content, file)
        return prepare_data(self.config(**keys), self.tokenizer, pairs=pairs, masked=masked)

    def shown(self, *arguments, **keys):
        return self.show(self.prepare(*arguments, **keys).train)

    def show(self, examples):
        """Each example's text, with the supervised runs in ⟦ ⟧."""
        texts = []
        for example in examples:
            trained = example.labels != IGNORED
            assert (example.labels[trained] == example.input_ids[trained]).all()
            cuts = [0, *(at for at in range(1, len(trained)) if trained[at] != trained[at - 1]), len(trained)]
            runs = [(trained[a], self.tokenizer.decode(example.input_ids[a:b])) for a, b in pairwise(cuts)]
            texts.append("".join(f"⟦{text}⟧" if is_trained else text for is_trained, text in runs))
        return texts
