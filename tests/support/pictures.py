"""Tiny vision-language models with their processors, rows with images, and what plain transformers makes of them."""

import functools
from pathlib import Path

import numpy as np
import peft
import PIL.Image
import torch
import transformers

from ftkit.data.images.llama4 import Llama4ImageProcessorPil
from tests.data.tiny import byte_tokenizer
from tests.support import oracle
from tests.support.cases import SETTINGS, Result, assert_same, run_ftkit, write_rows
from tests.support.zoo import LISTED, model_class

TEMPLATE = (
    "{% for m in messages %}{{ m.role[0] }}{% if m.content is string %}: {{ m.content }}{% else %}"
    "{{ ':' if m.content[0].type == 'image' else ': ' }}{% for part in m.content %}"
    "{{ 'TOKEN' if part.type == 'image' else part.text }}{% endfor %}{% endif %}</s>{% endfor %}"
    "{% if add_generation_prompt %}a:{% endif %}"
)
_LLAMA4_TOKENS = ("image", "patch", "image_start", "image_end", "tile_x_separator", "tile_y_separator")
_GRID = [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
# The token that a template writes, the one that features replace, and the others.
_TOKENS = {
    "llama4": [f"<|{name}|>" for name in _LLAMA4_TOKENS],
    "idefics3": ["<image>", "<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>", *_GRID],
    "llava": ["<image>", "<image>"],
    "mistral3": ["[IMG]", "[IMG]", "[IMG_BREAK]", "[IMG_END]"],
}
_VISION = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 28, "patch_size": 7}


def make_processor(family):
    tokenizer = byte_tokenizer(TEMPLATE.replace("TOKEN", _TOKENS[family][0]))
    tokenizer.add_special_tokens({"extra_special_tokens": list(dict.fromkeys(_TOKENS[family]))})
    shared = {"tokenizer": tokenizer, "chat_template": tokenizer.chat_template}
    if family == "llama4":
        pixels = Llama4ImageProcessorPil(size={"height": 28, "width": 28}, max_patches=4)
        return transformers.Llama4Processor(pixels, patch_size=7, **shared)
    if family == "idefics3":
        pixels = transformers.Idefics3ImageProcessorPil(size={"longest_edge": 56}, max_image_size={"longest_edge": 28})
        return transformers.Idefics3Processor(pixels, image_seq_len=4, **shared)
    if family == "mistral3":
        pixels = transformers.PixtralImageProcessorPil(size={"longest_edge": 28}, patch_size=7)
        return transformers.PixtralProcessor(pixels, patch_size=7, spatial_merge_size=2, **shared)
    pixels = transformers.CLIPImageProcessorPil(size={"shortest_edge": 28}, crop_size=28)
    features = {"vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
    return transformers.LlavaProcessor(pixels, patch_size=7, **features, **shared)


def write_model(family, folder, weights=True):
    processor = make_processor(family)
    if family in ("llama4", "mistral3"):
        text, vision = (LISTED[family][1][part] for part in ("text_config", "vision_config"))
    else:
        text, vision = LISTED["llama"][1] | {"model_type": "llama"}, {"intermediate_size": 32}
    token = {"image_token_id": processor.tokenizer.convert_tokens_to_ids(_TOKENS[family][1])}
    config = transformers.AutoConfig.for_model(
        family,
        text_config=text | {"vocab_size": len(processor.tokenizer)},
        vision_config=vision | _VISION,
        **(token | {"pad_token_id": 0} if family == "idefics3" else {"image_token_index": token["image_token_id"]}),
    )
    processor.save_pretrained(folder)
    config.save_pretrained(folder)
    if weights:
        torch.manual_seed(0)
        model = model_class(config)(config)
        with torch.no_grad():
            for each in model.parameters():
                each.normal_(std=0.15) if each.ndim > 1 else each.add_(0.1 * torch.randn_like(each))
        model.save_pretrained(folder)
    return processor


def noise(seed, width=20, height=20):
    return PIL.Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8))


def asked(question, answer, *images):
    parts = [*({"type": "image", "path": path} for path in images), {"type": "text", "text": question}]
    return {"messages": [{"role": "user", "content": parts}, {"role": "assistant", "content": answer}]}


def standard_rows(folder):
    """Steps of five. The first has equal texts on equal and unequal images, the second none, the third just one."""
    for seed, size in enumerate([(20, 20), (20, 20), (60, 25), (30, 70)]):
        noise(seed, *size).save(folder / f"{seed}.png")
    seen = [asked("What?", "one", "0.png"), asked("What?", "two", "1.png"), asked("What?", "three", "0.png")]
    texts = [asked("Say" + "!" * number, str(7**number)) for number in range(8)]
    return [*seen, asked("Both?", "yes", "2.png", "3.png"), *texts[:7], asked("Wide?", "very", "2.png"), texts[7]]


def processed(processor, row, folder):
    """The model's inputs, with labels on the answer: the last message's text with its space, and its end token."""
    images = [PIL.Image.open(folder / part["path"]) for part in row["messages"][0]["content"] if "path" in part]
    text = processor.apply_chat_template(row["messages"])
    inputs = dict(processor(text=text, images=images or None, add_special_tokens=False, return_tensors="pt"))
    ids, answer = inputs["input_ids"][0].tolist(), len(row["messages"][-1]["content"]) + 2
    return {"input_ids": ids, "labels": [-100] * (len(ids) - answer) + ids[-answer:], "inputs": inputs}


def summed_loss(model, row):
    logits = model(**row["inputs"], use_cache=False).logits[0].float()
    return torch.nn.functional.cross_entropy(logits[:-1], torch.tensor(row["labels"][1:]), reduction="sum")


def train_plainly(base, adapter, rows):
    """Three steps of five rows, with the settings of `cases.SETTINGS`."""
    model = oracle.load_adapted(base, adapter, is_trainable=True).train()
    parameters = [each for each in model.parameters() if each.requires_grad]
    optimizer = torch.optim.AdamW(parameters, lr=1e-2, eps=1e-4, weight_decay=0.1)
    outcome = oracle.Outcome([], [], {})
    for batch in (rows[:5], rows[5:10], rows[10:]):
        loss = sum(summed_loss(model, row) for row in batch) / oracle.label_count(batch)
        loss.backward()
        outcome.losses.append(loss.item())
        outcome.grad_norms.append(torch.nn.utils.clip_grad_norm_(parameters, 0.5).item())
        optimizer.step()
        optimizer.zero_grad()
    state = peft.get_peft_model_state_dict(model, save_embedding_layers=False)
    outcome.adapter = {key: each.detach().clone() for key, each in state.items()}
    return outcome


class PictureCases:
    """`modes` says how the encoder and the projector are trained, such as `("lora", "full")`."""

    def __init__(self, cases):
        self.cases, self.folder = cases, cases.fresh_path()
        self.folder.mkdir()
        self.rows = standard_rows(self.folder)
        self.data = write_rows(self.folder / "rows.jsonl", self.rows)
        self.processor, self.adapter, self.expected = map(functools.cache, (self._model, self._adapter, self._expected))

    def _model(self, family):
        return write_model(family, self.folder / family)

    def model(self, family):
        self.processor(family)
        return self.folder / family

    def inputs(self, family):
        return [processed(self.processor(family), row, self.folder) for row in self.rows]

    def _adapter(self, family, modes):
        model = oracle.load_base(self.model(family))
        root = "" if family == "llama4" else "model."
        parts = [root + name for name, _ in model.get_submodule(root[:-1]).named_children()]
        words = (("vision",), ("projector", "connector"))
        towers = [next(part for part in parts if any(word in part for word in own)) for own in words]
        mode_of = dict(zip(towers, modes, strict=True))
        linears = [
            name
            for name, module in model.named_modules()
            if type(module) is torch.nn.Linear
            and not name.endswith("lm_head")
            and all(mode in ("lora", "dora") or not name.startswith(tower) for tower, mode in mode_of.items())
        ]
        whole = [tower for tower, mode in mode_of.items() if mode == "full"] or None
        options = {"target_modules": linears, "modules_to_save": whole, "use_dora": "dora" in modes}
        folder = self.cases.fresh_path()
        oracle.write_random_adapter(self.model(family), folder, **options)
        return folder

    def _expected(self, family, modes):
        return train_plainly(self.model(family), self.adapter(family, modes), self.inputs(family))

    def train(self, family, modes, size, *overrides, job=run_ftkit):
        output = next((word.partition("=")[2] for word in overrides if word.startswith("output_dir=")), None)
        output = Path(output or self.cases.fresh_path())
        paths = {"model.path": self.model(family), "lora.init_from": self.adapter(family, modes)}
        keys = paths | {"dataset.path": self.data, "output_dir": output, "train.self_check": "off"}
        keys |= {"model.vision_encoder": modes[0].replace("dora", "lora"), "model.projector": modes[1]}
        self.cases.ranks.run(size, job, [*SETTINGS, *(f"{key}={keys[key]}" for key in keys), *overrides])
        return Result(output)

    def check(self, family, modes, size, *overrides, job=run_ftkit):
        result = self.train(family, modes, size, *overrides, job=job)
        assert_same(result.outcome, self.expected(family, modes))
        return result
