"""torchtune's Llama, LoRA and chunked loss. Its adapters have the base's dtype, as in its recipes."""

import torch
import transformers
from job import IGNORED, Job
from torchtune.models.convert_weights import hf_to_tune
from torchtune.models.llama3_2 import lora_llama3_2
from torchtune.modules.loss import CEWithChunkedOutputLoss
from torchtune.modules.peft import get_adapter_params, set_trainable_params
from torchtune.training import set_default_dtype


def load(job: Job) -> torch.nn.Module:
    original = transformers.LlamaForCausalLM.from_pretrained(job.model, dtype="auto")
    config = original.config
    with set_default_dtype(job.dtype):
        model = lora_llama3_2(
            ["q_proj", "k_proj", "v_proj", "output_proj"],
            apply_lora_to_mlp=True,
            vocab_size=config.vocab_size,
            num_layers=config.num_hidden_layers,
            num_heads=config.num_attention_heads,
            num_kv_heads=config.num_key_value_heads,
            embed_dim=config.hidden_size,
            max_seq_len=min(8192, config.max_position_embeddings),
            intermediate_dim=config.intermediate_size,
            norm_eps=config.rms_norm_eps,
            rope_base=config.rope_parameters["rope_theta"],
            scale_factor=config.rope_parameters.get("factor", 1),
            lora_rank=job.rank,
            lora_alpha=2 * job.rank,
            tie_word_embeddings=config.tie_word_embeddings,
        )
    weights = hf_to_tune(
        original.state_dict(), config.num_attention_heads, config.num_key_value_heads, config.hidden_size
    )
    model.load_state_dict(weights, strict=False)
    set_trainable_params(model, get_adapter_params(model))
    job.compile_blocks(model.layers)
    return model.to(job.device)


def main() -> None:
    job = Job()
    model, mean_loss = load(job), CEWithChunkedOutputLoss()
    model.set_num_output_chunks(mean_loss.num_output_chunks)
    job.train(model, lambda ids, targets: mean_loss(model(ids), targets) * (targets != IGNORED).sum())


if __name__ == "__main__":
    main()
