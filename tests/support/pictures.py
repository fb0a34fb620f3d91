"""Tiny vision-language models with their processors, rows with images, and what plain transformers makes of them."""

import functools
import json
import re
from pathlib import Path

import numpy as np
import peft
import PIL.Image
import torch
import transformers

from ftkit.data.images.gemma4_unified import Gemma4UnifiedImageProcessorPil
from ftkit.data.images.llama4 import Llama4ImageProcessorPil
from ftkit.data.images.processor import for_images_only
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
    "gemma3": ["<start_of_image>", "<image_soft_token>", "<end_of_image>", "<end_of_turn>"],
    "gemma4": [
        "<|image|>",
        "<|image|>",
        "<|image>",
        "<image|>",
        "<|audio|>",
        "<|audio>",
        "<audio|>",
        "<|video|>",
        "<turn|>",
    ],
    "qwen": ["<|image_pad|>", "<|image_pad|>", "<|vision_start|>", "<|vision_end|>", "<|video_pad|>"],
}
_NAMED_TOKENS = {
    "gemma3": ("boi_token", "image_token", "eoi_token"),
    "gemma4": ("image_token", "image_token", "boi_token", "eoi_token", "audio_token", "boa_token", "eoa_token"),
}
# A video processor cannot be built without torchvision, so these stand for the settings of the parts that go unused.
_UNUSED = {"video_processor": {"fps": 2}, "feature_extractor": {"sampling_rate": 16000}}
_QWEN_VISION = {"depth": 3, "patch_size": 4, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2}
_QWEN_VISION |= {"out_hidden_size": 32, "num_position_embeddings": 16}
_GEMMA4_VISION = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
_GEMMA4_VISION |= {"num_key_value_heads": 2, "head_dim": 16, "patch_size": 2, "pooling_kernel_size": 2}
_GEMMA4_VISION |= {"position_embedding_size": 64}
_AUDIO = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "output_proj_dims": 32}
# Name: model type, text config and the other settings.
_RECENT = {
    "qwen3_5": ("qwen3_5", LISTED["qwen3_5_text"][1], {"vision_config": _QWEN_VISION}),
    "qwen3_5_moe": ("qwen3_5_moe", LISTED["qwen3_5_moe"][1]["text_config"], {"vision_config": _QWEN_VISION}),
    "qwen3_vl": (
        "qwen3_vl",
        LISTED["qwen3_vl"][1]["text_config"] | {"num_hidden_layers": 3},
        {"vision_config": _QWEN_VISION | {"deepstack_visual_indexes": [0, 1]}},
    ),
    "qwen3_vl_moe": (
        "qwen3_vl_moe",
        LISTED["qwen3_vl"][1]["text_config"]
        | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
        {"vision_config": _QWEN_VISION | {"deepstack_visual_indexes": [1]}},
    ),
    "qwen2_5_vl": (
        "qwen2_5_vl",
        LISTED["qwen2_5_vl"][1]["text_config"],
        {"vision_config": _QWEN_VISION | {"window_size": 16, "fullatt_block_indexes": [1]}},
    ),
    "gemma3": ("gemma3", LISTED["gemma3"][1], LISTED["gemma3_vision"][1] | {"mm_tokens_per_image": 16}),
    # As the small ones are: causal, with per-layer embeddings, clipping in the encoder, and a tower for sound.
    "gemma4": (
        "gemma4",
        LISTED["gemma4"][1],
        {"vision_config": _GEMMA4_VISION | {"use_clipped_linears": True}, "audio_config": _AUDIO},
    ),
    "gemma4_unified": (
        "gemma4_unified",
        LISTED["gemma4_unified"][1]["text_config"] | {"sliding_window": 70},
        {"vision_config": {"patch_size": 2, "pooling_kernel_size": 2, "mm_embed_dim": 32, "output_proj_dims": 32}},
    ),
    # As the large ones are: an image's tokens see each other in the layers with a window.
    "gemma4_moe": (
        "gemma4",
        LISTED["gemma4_moe"][1]["text_config"] | {"use_bidirectional_attention": "vision"},
        {"vision_config": _GEMMA4_VISION | {"standardize": True}},
    ),
}
_VISION = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 28, "patch_size": 7}


def _kind(family):
    return "qwen" if family.startswith("qwen") else family.partition("_")[0]


def make_processor(family):
    kind, tokens = _kind(family), _TOKENS[_kind(family)]
    written = f"{tokens[2]}{tokens[0]}{tokens[3]}" if kind == "qwen" else tokens[0]
    named = dict(zip(_NAMED_TOKENS.get(kind, ()), tokens, strict=False))
    tokenizer = byte_tokenizer(TEMPLATE.replace("TOKEN", written), pad_token="<|im_start|>", **named)
    tokenizer.add_special_tokens({"extra_special_tokens": list(dict.fromkeys(tokens))})
    shared = {"tokenizer": tokenizer, "chat_template": tokenizer.chat_template}
    if kind == "qwen":
        pixels = transformers.Qwen2VLImageProcessorPil(patch_size=4, min_pixels=64, max_pixels=1024)
        whole = transformers.Qwen2_5_VLProcessor if family == "qwen2_5_vl" else transformers.Qwen3VLProcessor
        return for_images_only(whole)(pixels, **shared)
    if kind == "gemma3":
        tokenizer.add_tokens(["\n" * count for count in (2, 3, 4)])  # as in Gemma's vocabulary
        pixels = transformers.Gemma3ImageProcessorPil(size={"height": 28, "width": 28})
        return transformers.Gemma3Processor(pixels, image_seq_length=16, **shared)
    if family == "gemma4_unified":
        pixels = Gemma4UnifiedImageProcessorPil(patch_size=2, pooling_kernel_size=2, max_soft_tokens=70)
        return for_images_only(transformers.Gemma4UnifiedProcessor)(None, pixels, video_processor=None, **shared)
    if kind == "gemma4":
        pixels = transformers.Gemma4ImageProcessorPil(patch_size=2, pooling_kernel_size=2, max_soft_tokens=70)
        return for_images_only(transformers.Gemma4Processor)(None, pixels, video_processor=None, **shared)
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


def _config(family, processor):
    size, number = len(processor.tokenizer), processor.tokenizer.convert_tokens_to_ids(_TOKENS[_kind(family)][1])
    if family in _RECENT:
        kind, text, others = _RECENT[family]
        sizes = {key: size for key in ("vocab_size", "vocab_size_per_layer_input") if key in text}
        token = {"image_token_index" if kind == "gemma3" else "image_token_id": number}
        return transformers.AutoConfig.for_model(
            kind, **others | token | {"text_config": text | sizes | {"pad_token_id": 2}}
        )
    if family in ("llama4", "mistral3"):
        text, vision = (LISTED[family][1][part] for part in ("text_config", "vision_config"))
    else:
        text, vision = LISTED["llama"][1] | {"model_type": "llama"}, {"intermediate_size": 32}
    return transformers.AutoConfig.for_model(
        family,
        text_config=text | {"vocab_size": size},
        vision_config=vision | _VISION,
        **({"image_token_id": number, "pad_token_id": 0} if family == "idefics3" else {"image_token_index": number}),
    )


def write_model(family, folder, weights=True):
    processor = make_processor(family)
    config = _config(family, processor)
    processor.tokenizer.save_pretrained(folder)
    settings = processor.to_dict() | {key: _UNUSED[key] for key in _UNUSED if getattr(processor, key, 0) is None}
    (folder / "processor_config.json").write_text(json.dumps(settings))
    config.save_pretrained(folder)
    if weights:
        torch.manual_seed(0)
        model = model_class(config)(config)
        with torch.no_grad():
            for each in model.parameters():
                each.normal_(std=0.15) if each.ndim > 1 else each.add_(0.1 * torch.randn_like(each))
            for name, each in model.named_parameters():  # Gemma 4 does not scale its scores, which magnifies rounding
                each.mul_(0.25 if family.startswith("gemma4") and name.endswith("q_norm.weight") else 1)
            for name, each in model.named_buffers():  # Gemma 4's encoder keeps bounds and statistics in its files
                if name.endswith(("_min", "_max", "std_bias", "std_scale")):
                    each.fill_({"min": -1.5, "max": 1.5, "bias": 0.3, "scale": 0.7}[name.rpartition("_")[2]])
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
        encoder, projector = modes

        def mode_of(name):
            if re.search("projector|connector|merger|embed_vision", name) and "vision_model" not in name:
                return projector
            return "frozen" if "audio" in name else encoder if re.search("vision|visual", name) else "lora"

        linears = [
            name
            for name, module in model.named_modules()
            if type(module) is torch.nn.Linear
            and not name.endswith(("lm_head", "router", "router.proj", "shared_expert_gate"))
            and mode_of(name) in ("lora", "dora")
        ]
        root = "" if family == "llama4" else "model."
        parts = [root + name for name, _ in model.get_submodule(root[:-1]).named_children()]
        if family.startswith("qwen") and encoder != "full":
            parts += [name for name, part in model.named_modules() if "PatchMerger" in type(part).__name__]
        whole = [part for part in parts if mode_of(part) == "full"] or None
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
