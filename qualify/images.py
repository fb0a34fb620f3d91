"""Training on images, with the two families whose images change how the language model runs."""

import json
import random
from pathlib import Path
from typing import Any

import peft
import PIL.Image
import torch
import transformers

from ftkit.data.images.processor import for_images_only
from qualify.context import Context, expect
from qualify.models import byte_tokenizer
from qualify.training import run

_COLOURS = ("red", "green", "blue", "yellow")
_TEXT = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 4, "vocab_size": 1024, "head_dim": 128}
_TEXT |= {"num_attention_heads": 4, "num_key_value_heads": 2, "pad_token_id": 0}
_VISION = {"hidden_size": 128, "intermediate_size": 256, "patch_size": 16}
_TOKENS = {"image_token": "<image>", "video_token": "<video>", "boi_token": "<boi>", "eoi_token": "<eoi>"}


def _write_model(family: str, folder: Path) -> Any:
    """Write a narrow random `qwen3_vl` or `gemma3`, and return its processor."""
    tokenizer = byte_tokenizer(1000, extra_special_tokens=_TOKENS)
    if family == "qwen3_vl":
        pixels = transformers.Qwen2VLImageProcessorPil(patch_size=16)
        processor = for_images_only(transformers.Qwen3VLProcessor)(pixels, tokenizer)
        vision = _VISION | {"depth": 2, "num_heads": 2, "out_hidden_size": 256, "deepstack_visual_indexes": [0]}
        settings = {"text_config": _TEXT, "vision_config": vision, "image_token_id": tokenizer.image_token_id}
    else:
        pixels = transformers.Gemma3ImageProcessorPil(size={"height": 128, "width": 128})
        processor = transformers.Gemma3Processor(pixels, tokenizer, image_seq_length=64)
        text = _TEXT | {"layer_types": ["sliding_attention", "full_attention"] * 2, "sliding_window": 32}
        vision = _VISION | {"num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 128}
        settings = {"text_config": text, "vision_config": vision, "mm_tokens_per_image": 64}
        settings["image_token_index"] = tokenizer.image_token_id
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **settings)
    model = transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16)
    for name, parameter in model.named_parameters():
        if "mm_input_projection" in name:  # it starts at zero, which would hide the image
            parameter.data.normal_(std=0.1)
    for part in (model, tokenizer, pixels):
        part.save_pretrained(folder)
    (folder / "processor_config.json").write_text(json.dumps({"image_seq_length": 64} if family == "gemma3" else {}))
    return processor


def trains(context: Context, family: str, *keys: str) -> str:
    """A run on images of several sizes learns, and PEFT finds the same validation loss with its adapter."""
    processor, numbers = _write_model(family, base := context.folder / "base"), random.Random(0)
    rows = [{"image": f"{colour}.png", "prompt": "Which colour?", "completion": colour} for colour in _COLOURS]
    for row in rows:
        size = (numbers.randint(64, 256), numbers.randint(64, 256))
        PIL.Image.new("RGB", size, row["completion"]).save(context.folder / row["image"])
    (data := context.folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    paths = (f"model.path={base}", f"dataset.path={data}", f"dataset.val_path={data}", "dataset.allow_overlap=true")
    steps = ("train.max_steps=6", "train.global_batch_size=4", "optimizer.lr=1e-3", "eval.every_steps=2")
    finished = run(context, "run", *paths, *steps, "model.vision_encoder=lora", *keys)

    model = transformers.AutoModelForImageTextToText.from_pretrained(base, dtype=torch.float32)
    model = peft.PeftModel.from_pretrained(model, finished.folder / "adapter").eval()
    losses = []
    for row in rows:
        text = f"<turn>user\n{processor.image_token}{row['prompt']}</turn><turn>assistant\n{row['completion']}</turn>"
        inputs = processor(text=text, images=[PIL.Image.open(context.folder / row["image"])], return_tensors="pt")
        answer = len(row["completion"]) + 1
        with torch.no_grad():
            logits = model(**inputs).logits[0, -answer - 1 : -1]
        losses.append(torch.nn.functional.cross_entropy(logits, inputs["input_ids"][0, -answer:], reduction="none"))
    expected, (first, *_, last) = float(torch.cat(losses).mean()), finished.column("eval_loss")
    detail = f"the validation loss went from {first:.4g} to {last:.4g}, and PEFT finds {expected:.4g}"
    expect(abs(last - expected) < 0.1 * (first - last), detail)
    return detail
