"""Fine-tunes the default model on the bundled sample, and shows its answers before and after."""

import subprocess
import sys
import time
from typing import Any

import ftkit.runtime.log  # noqa: F401  (first, since it silences what the imports below say about torchao)

# isort: split
import torch
import transformers
from peft import PeftModel

QUESTIONS = ("What is the capital of France?", "Why do cats purr?")
SETTINGS = ("train.max_steps=24", "train.global_batch_size=8", "optimizer.lr=1e-3")


def answer(model: Any, tokenizer: Any, question: str) -> str:
    chat = [{"role": "user", "content": question}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt", return_dict=True)
    tokens = model.generate(**prompt, max_new_tokens=40, do_sample=False)[0, prompt["input_ids"].shape[1] :]
    return " ".join(tokenizer.decode(tokens, skip_special_tokens=True).split())


def main() -> None:
    folder = f"runs/demo-{time.strftime('%Y%m%d-%H%M%S')}"
    ranks = f"--nproc-per-node={torch.cuda.device_count() or 2}"
    launch = [sys.executable, "-m", "ftkit.cli.main", "launch", "--nnodes=1", ranks]
    if status := subprocess.run([*launch, *SETTINGS, f"output_dir={folder}"]).returncode:
        sys.exit(status)

    transformers.logging.disable_progress_bar()
    adapter = f"{folder}/adapter"
    tokenizer = transformers.AutoTokenizer.from_pretrained(adapter)
    base = transformers.AutoModelForCausalLM.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct", dtype=torch.float32)
    before = [answer(base, tokenizer, question) for question in QUESTIONS]
    tuned = PeftModel.from_pretrained(base, adapter, torch_device="cpu")
    for question, old in zip(QUESTIONS, before, strict=True):
        print(f"\n{question}\n  before: {old}\n  after:  {answer(tuned, tokenizer, question)}")


if __name__ == "__main__":
    main()
