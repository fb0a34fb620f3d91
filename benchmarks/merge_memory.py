"""How much memory `ftkit merge` takes beyond its imports, on a random Llama 4 that is stored as one file.

python benchmarks/merge_memory.py [LAYERS]
"""

import multiprocessing
import sys
import tempfile
from pathlib import Path

import peft
import torch
import transformers

import ftkit.export.merge  # noqa: F401  (so that the first reading includes it)
from ftkit.cli import merge
from ftkit.runtime.device import peak_memory

MIB = 2**20


def write(folder: Path, layers: int) -> None:
    sizes = {"hidden_size": 1024, "intermediate_size": 1024, "num_attention_heads": 8, "vocab_size": 1024}
    config = transformers.Llama4TextConfig(num_hidden_layers=layers, pad_token_id=0, **sizes)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    for parameter in model.to_empty(device="cpu").parameters():
        parameter.data.copy_(0.02 * torch.randn(parameter.shape[-1]))
    model.save_pretrained(folder / "base")
    experts = ["experts.gate_up_proj", "experts.down_proj"]
    lora = peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj"], target_parameters=experts, init_lora_weights=False)
    peft.get_peft_model(model, lora).save_pretrained(folder / "adapter")


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder, layers = Path(name), int(sys.argv[1]) if sys.argv[1:] else 3
        writer = multiprocessing.get_context("fork").Process(target=write, args=(folder, layers))
        writer.start()
        writer.join()
        before = peak_memory(torch.device("cpu"))
        merge.main([str(folder / "adapter"), str(folder / "out"), f"model.path={folder / 'base'}"])
        size = (folder / "out" / "model.safetensors").stat().st_size / MIB
        grown = (peak_memory(torch.device("cpu")) - before) / MIB
        print(f"Merging one file of {size:,.0f} MiB raised the peak by {grown:.0f} MiB")


if __name__ == "__main__":
    main()
