"""Prompts a second and peak memory of ftkit's GRPO beside TRL's, with sampling, rewards and the update all timed.

    python benchmarks/grpo_speed.py CHATS.jsonl [--max-new-tokens 64] [--batch-size 2] [--dtype float32]

Both sides sample 8 answers of exactly --max-new-tokens to each prompt: they get a copy of the model whose end token is
one that it never writes. The reward is a checksum of the answer, so no group's rewards are equal and none is skipped.
"""

import argparse
import itertools
import json
import tempfile
from pathlib import Path

import transformers
from contest import parse
from runs import PEERS, Work

CPU = {
    "ftkit": ["train.compile=false"],
    "trl_grpo": ["micro_batch=1", "micro_batch=4", "micro_batch=1 continuous=1"],
}
GPU = {
    "ftkit": ["train.compile=false", "train.compile=true"],
    "trl_grpo": ["micro_batch=8", "micro_batch=8 continuous=1", "micro_batch=8 cache=static", "micro_batch=8 liger=1"],
}
_NEVER_WRITTEN = "<empty_output>"


def write_endless_model(model: str, folder: Path) -> transformers.PreTrainedTokenizerBase:
    """Save the model with another end token and no chat template, and return its tokenizer as it was."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(model, eos_token=_NEVER_WRITTEN, chat_template=None)
    tokenizer.chat_template = None
    tokenizer.save_pretrained(folder)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(model)
    loaded.config.eos_token_id = loaded.generation_config.eos_token_id = tokenizer.eos_token_id
    loaded.save_pretrained(folder)
    return transformers.AutoTokenizer.from_pretrained(model)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--max-new-tokens", type=int, default=64)
    arguments, contest = parse(parser, CPU, GPU, repeats=False, batch_size=2)
    limit, steps = arguments.max_new_tokens, arguments.warmup + arguments.steps
    own = f"grpo.max_new_tokens={limit} grpo.rewards=[{PEERS / 'reward.py'}:checksum]"
    with tempfile.TemporaryDirectory() as scratch, arguments.data.open() as lines:
        model, rows = Path(scratch) / "model", Path(scratch) / "prompts.jsonl"
        tokenizer = write_endless_model(arguments.model, model)
        chats = (json.loads(line)["messages"][:-1] for line in itertools.islice(lines, steps * arguments.batch_size))
        prompts = (tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False) for chat in chats)
        rows.write_text("".join(json.dumps({"prompt": prompt}) + "\n" for prompt in prompts))
        job = (str(model), rows, arguments.dtype, arguments.batch_size, steps)
        contest.run(Work(*job, recipe="lora_grpo_distributed", unit="prompts", keys=own, max_new_tokens=limit))


if __name__ == "__main__":
    main()
