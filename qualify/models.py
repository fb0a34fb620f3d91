"""Random models of published shapes, with a generated tokenizer, and what plain transformers + PEFT make of them."""

import tempfile
from pathlib import Path
from typing import Any

import peft
import tokenizers
import torch
import transformers

from qualify.context import Context

SHAPES: dict[str, dict[str, Any]] = {
    "smollm2_135m": {
        "model_type": "llama",
        "hidden_size": 576,
        "intermediate_size": 1536,
        "num_hidden_layers": 30,
        "num_attention_heads": 9,
        "num_key_value_heads": 3,
        "vocab_size": 49152,
        "tie_word_embeddings": True,
    },
    "llama3_8b": {
        "model_type": "llama",
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "vocab_size": 128256,
    },
    "granite_1b_a400m": {
        "model_type": "granitemoe",
        "hidden_size": 1024,
        "intermediate_size": 512,
        "num_hidden_layers": 24,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "num_local_experts": 32,
        "num_experts_per_tok": 8,
        "vocab_size": 49155,
        "tie_word_embeddings": True,
    },
    "modernbert_base": {
        "model_type": "modernbert",
        "hidden_size": 768,
        "intermediate_size": 1152,
        "num_hidden_layers": 22,
        "num_attention_heads": 12,
        "vocab_size": 50368,
        "cls_token_id": 1,
        "sep_token_id": 2,
    },
}
# The grouped kernel takes no such width. So on any GPU these experts take the padded matmul, as all do on an A100.
SHAPES["padded_experts"] = SHAPES["granite_1b_a400m"] | {"intermediate_size": 516}
_NARROW = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4, "vocab_size": 1024}
_FOUR_LAYERS = _NARROW | {"num_hidden_layers": 4, "num_key_value_heads": 2}
_EXPERTS = {
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 128,
    "n_group": 1,
    "topk_group": 1,
}
# One of each kind of layer. They are narrow, on any device, but their heads have the published sizes.
FAMILIES: dict[str, dict[str, Any]] = {
    "qwen3_5": _FOUR_LAYERS | {"model_type": "qwen3_5_text", "linear_num_key_heads": 2, "linear_num_value_heads": 4},
    "gemma4": _FOUR_LAYERS
    | {"model_type": "gemma4_text", "layer_types": ["sliding_attention", "full_attention"] * 2}
    | {"num_kv_shared_layers": 2, "sliding_window": 32, "vocab_size_per_layer_input": 1024},
    "lfm2": _FOUR_LAYERS | {"model_type": "lfm2", "layer_types": ["conv", "full_attention"] * 2},
    "nemotron_h": _NARROW
    | _EXPERTS
    | {"model_type": "nemotron_h", "layers_block_type": ["linear_attention", "mlp", "full_attention", "moe"]}
    | {"num_key_value_heads": 2, "mamba_num_heads": 8, "n_groups": 2, "moe_shared_expert_intermediate_size": 256},
    "deepseek_v3": _FOUR_LAYERS
    | _EXPERTS
    | {"model_type": "deepseek_v3", "num_key_value_heads": 4, "q_lora_rank": 256},
    "glm4_moe": _FOUR_LAYERS | _EXPERTS | {"model_type": "glm4_moe", "head_dim": 128},
    "gpt_oss": _FOUR_LAYERS | {"model_type": "gpt_oss", "num_local_experts": 8, "sliding_window": 32},
}
_CHECKED_LAYERS = 4  # more would find no more faults
# On a CPU, these replace the sizes that a shape has.
_SMALL = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_local_experts": 4,
    "num_experts_per_tok": 2,
    "vocab_size": 1024,
}
_SPECIAL_TOKENS = {"pad_token": "<pad>", "bos_token": "<turn>", "eos_token": "</turn>", "mask_token": "<mask>"}
_TEMPLATE = (
    "{% for message in messages %}<turn>{{ message.role }}\n{{ message.content }}</turn>{% endfor %}"
    "{% if add_generation_prompt %}<turn>assistant\n{% endif %}"
)


def model_folder(context: Context, shape: str, all_layers: bool = False, seed: int = 0) -> Path:
    """The folder of a random model in bfloat16. The first check that asks for it writes it."""
    folder = context.shared / f"{shape}-{'whole' if all_layers else 'shallow'}-{seed}"
    if folder.exists():
        return folder
    sizes = FAMILIES.get(shape) or SHAPES[shape] | ({} if all_layers else {"num_hidden_layers": _CHECKED_LAYERS})
    if context.device == "cpu" and shape in SHAPES:
        sizes = {name: _SMALL.get(name, value) for name, value in sizes.items()}
    config = transformers.AutoConfig.for_model(
        **sizes, max_position_embeddings=8192, pad_token_id=0, bos_token_id=1, eos_token_id=2
    )
    causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    auto_class = transformers.AutoModelForCausalLM if causal else transformers.AutoModelForMaskedLM
    torch.manual_seed(seed)
    with torch.device(context.device if all_layers else "cpu"):  # a CPU takes minutes to draw 8 billion numbers
        model = auto_class.from_config(config, dtype=torch.bfloat16)
    partial = Path(tempfile.mkdtemp(dir=context.folder))
    model.save_pretrained(partial, max_shard_size="5GB")
    byte_tokenizer(config.vocab_size).save_pretrained(partial)
    del model
    torch.cuda.empty_cache()  # the runs that follow need the whole device
    try:
        partial.rename(folder)
    except OSError:
        if not folder.exists():  # else a check beside this one was quicker
            raise
    return folder


def byte_tokenizer(size: int, **options: Any) -> Any:
    """One token for each byte. The rest of the vocabulary is words that only a model writes."""
    tokens = [*_SPECIAL_TOKENS.values(), *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    tokens += [f"Ġw{index}" for index in range(len(tokens), size)]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({token: index for index, token in enumerate(tokens)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, chat_template=_TEMPLATE, **_SPECIAL_TOKENS, **options
    )


def write_random_adapter(base: Path, folder: Path) -> Path:
    """An adapter from PEFT, with a B that is not zero, so that it changes the model's answers."""
    torch.manual_seed(0)
    config = peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", init_lora_weights=False)
    peft.get_peft_model(Reference(base).model, config).save_pretrained(folder)
    return folder


class Reference:
    """Plain transformers + PEFT, on the CPU in float32, one example at a time."""

    def __init__(self, base: Path, adapter: Path | None = None) -> None:
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(base)
        model = transformers.AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32, use_kernels=False)
        self.model = (model if adapter is None else peft.PeftModel.from_pretrained(model, adapter)).eval()

    def _prompt_ids(self, question: str) -> list[int]:
        chat = [{"role": "user", "content": question}]
        return list(self.tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False))

    @torch.no_grad()
    def loss(self, chats: list[dict]) -> float:
        """The mean loss of the answers' tokens, in chats of one question and one answer."""
        total, count = 0.0, 0
        for question, answer in (chat["messages"] for chat in chats):
            prompt = self._prompt_ids(question["content"])
            answer_ids = self.tokenizer.encode(answer["content"] + self.tokenizer.eos_token)
            logits = self.model(input_ids=torch.tensor([prompt + answer_ids])).logits[0, len(prompt) - 1 : -1]
            total += torch.nn.functional.cross_entropy(logits, torch.tensor(answer_ids), reduction="sum").item()
            count += len(answer_ids)
        return total / count

    def answer(self, question: str, tokens: int) -> str:
        """The greedy answer, of at most that many tokens."""
        prompt = torch.tensor([self._prompt_ids(question)])
        written = self.model.generate(input_ids=prompt, max_new_tokens=tokens, do_sample=False)
        return str(self.tokenizer.decode(written[0, prompt.shape[1] :], skip_special_tokens=True)).strip()
