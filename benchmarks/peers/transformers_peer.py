"""transformers + PEFT in a plain loop, with adapters on the projections and the fused experts."""

import peft
import torch
import transformers
from job import Job
from trainer import load


def main() -> None:
    job = Job()
    options = {"experts_implementation": job.settings["experts"]} if "experts" in job.settings else {}
    model = load(job, transformers.AutoModelForCausalLM, **options).to(job.device)
    lora = peft.LoraConfig(
        r=job.rank,
        lora_alpha=2 * job.rank,
        target_modules=[name for name, module in model.named_modules() if name.endswith("_proj")],
        target_parameters=["experts.gate_up_proj", "experts.down_proj"],
    )
    model = peft.get_peft_model(model, lora).train()

    def summed_loss(ids: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        logits = model(input_ids=ids, use_cache=False).logits.float()
        return torch.nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="sum")

    job.train(model, summed_loss)


if __name__ == "__main__":
    main()
