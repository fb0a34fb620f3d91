"""The `model`, `checkpointer` and `tokenizer` sections: which weights, and which adapters on them."""

import posixpath
import re

from ftkit.config.torchtune.reading import COMPONENT, Section
from ftkit.errors import UserError

_LLAMA_LIKE = ("llama2", "code_llama2", "llama3", "llama3_1", "llama3_2", "llama3_3", "mistral", "gemma", "gemma2")
_FUSED = ("phi3", "phi4")
_FAMILIES = (*_LLAMA_LIKE, *_FUSED, "qwen2", "qwen2_5", "qwen3", "smol", "llama4", "llama3_2_vision")
_IN_FAMILY = re.compile(rf"torchtune\.models\.(?P<family>{'|'.join(_FAMILIES)})\.(?:_\w+\.)?(?P<name>\w+)")

_ATTENTION = {"q_proj": "q_proj", "k_proj": "k_proj", "v_proj": "v_proj", "output_proj": "o_proj"}
_MLP = ["gate_proj", "up_proj", "down_proj"]
# What a builder is told here, transformers reads from the model's config.json.
_ARCHITECTURE = (
    *("vocab_size", "num_layers", "num_heads", "num_kv_heads", "head_dim", "embed_dim", "intermediate_dim"),
    *("max_seq_len", "norm_eps", "rope_base", "scale_factor", "tie_word_embeddings", "image_size"),
)
_HF, _META = "FullModelHFCheckpointer", "FullModelMetaCheckpointer"
_CHECKPOINTERS = [
    f"torchtune.{module}.{name}" for module in ("training", "training.checkpointing", "utils") for name in (_HF, _META)
]
_USUAL_WEIGHTS = re.compile(r".*\.safetensors|pytorch_model.*\.bin|consolidated.*\.pth")
_OWN_TEMPLATES = ("torchtune.models.llama2.Llama2ChatTemplate", "torchtune.models.mistral.MistralChatTemplate")


def read_model(model: Section) -> None:
    """Convert the LoRA builder in `model` and its arguments."""
    if (found := _builder(model)) is None:
        return
    if not found["name"].startswith(("lora_", "qlora_")):
        return model.abandon(f"{found[0]} trains every weight, and ftkit trains adapters. Use its lora_ builder.")
    model.carry("lora_rank", "lora.rank", int, 8)
    model.carry("lora_alpha", "lora.alpha", float, 16)
    model.carry("lora_dropout", "lora.dropout", float, 0.0)
    if model.take("use_dora", bool, False):
        model.set("lora.use_dora", True, "use_dora")
    if model.take("quantize_base", bool, found["name"].startswith("qlora_")):
        model.set("model.quantization", "nf4", "quantize_base")
    _read_targets(model, found["family"])
    model.only("attn_dropout", 0, "is dropout in attention, which ftkit does not add.")
    model.ignore(*_ARCHITECTURE)
    model.finish()


def read_teacher(teacher: Section) -> None:
    """Check `teacher_model`. Its checkpointer names the weights."""
    if _builder(teacher) is not None:
        teacher.only("quantize_base", False, "quantises the teacher, which ftkit holds unquantised.")
        # A teacher's adapters start at zero and are never trained.
        teacher.ignore("lora_attn_modules", "apply_lora_to_mlp", "apply_lora_to_output", *_ARCHITECTURE)
        teacher.ignore("lora_rank", "lora_alpha", "lora_dropout")
        teacher.finish()


def _builder(model: Section) -> re.Match[str] | None:
    """Return the match of a model builder's family and name, or refuse the builder and return None."""
    written = model.take(COMPONENT, str)
    if not (found := _IN_FAMILY.fullmatch(written)):
        model.abandon(f"{written} is not a builder of a torchtune family that ftkit knows ({', '.join(_FAMILIES)}).")
    elif re.search("reward|classifier", found["name"]):
        model.abandon(f"{written} scores sequences, and ftkit trains language models.")
        return None
    return found


def _read_targets(model: Section, family: str) -> None:
    """Convert torchtune's switches for the adapted layers into `lora.target_modules`."""
    listed = model.take("lora_attn_modules", list)
    if wrong := [name for name in listed if not isinstance(name, str) or name not in _ATTENTION]:
        raise UserError(f"{model.name('lora_attn_modules')} holds {wrong[0]}. It takes: {', '.join(_ATTENTION)}.")
    attention = [_ATTENTION[name] for name in listed]
    mlp, head = model.take("apply_lora_to_mlp", bool, False), model.take("apply_lora_to_output", bool, False)
    names = attention + _MLP * mlp + ["lm_head"] * head
    targets: str | list[str] = names
    if family in _FUSED:
        targets = _fused_targets(model, names)
    elif family == "llama3_2_vision":
        targets = _cross_attention_targets(model, attention, mlp, head)
    elif family == "llama4":
        targets = _llama4_targets(model, names, mlp)
    model.set("lora.target_modules", targets, "lora_attn_modules")
    model.set("lora.experts", mlp, "apply_lora_to_mlp")


def _fused_targets(model: Section, names: list[str]) -> list[str]:
    """Return the targets for Phi, whose projections transformers fuses."""
    fused = dict.fromkeys(("q_proj", "k_proj", "v_proj"), "qkv_proj") | dict.fromkeys(_MLP[:2], "gate_up_proj")
    if any(name in fused for name in names):
        model.differs(
            "lora_attn_modules",
            "in transformers, Phi has one layer for q, k and v and one for gate and up. Each takes one adapter, "
            "which covers all of its parts.",
        )
    return list(dict.fromkeys(fused.get(name, name) for name in names))


def _has_adapters(model: Section, key: str, default: str) -> bool:
    if (how := model.take(key, str, default).lower()) not in ("lora", "frozen"):
        model.refuse(key, f"{how} is not what torchtune's LoRA builders take. Write lora or frozen.")
    return how == "lora"


def _set_towers(model: Section, encoder: bool, projector: bool) -> None:
    model.set("model.vision_encoder", "lora" if encoder else "frozen", "encoder_trainable")
    model.set("model.projector", "lora" if projector else "frozen", "fusion_trainable")


def _llama4_targets(model: Section, names: list[str], mlp: bool) -> list[str]:
    """Return the targets for Llama 4, and set how its vision encoder and projector are trained."""
    if not _has_adapters(model, "decoder_trainable", "lora"):
        model.refuse("decoder_trainable", "ftkit needs adapters in Llama 4's language model. Write lora.")
    encoder = _has_adapters(model, "encoder_trainable", "frozen")
    _set_towers(model, encoder, _has_adapters(model, "fusion_trainable", "lora"))
    if mlp:
        model.differs("apply_lora_to_mlp", "a routed expert's gate and up are one matrix, and share one adapter.")
    return names + ["fc1", "fc2"] * (encoder and mlp)


def _cross_attention_targets(model: Section, attention: list[str], mlp: bool, head: bool) -> str:
    """Return a regular expression for the targets of Llama 3.2 Vision.

    torchtune's fusion parts are the layers that attend to the image, and the encoder's global layers.
    """
    decoder, encoder, fusion = (
        _has_adapters(model, f"{part}_trainable", default)
        for part, default in (("decoder", "frozen"), ("encoder", "lora"), ("fusion", "lora"))
    )
    model.differs(COMPONENT, "the keys carry over, but ftkit cannot train Llama 3.2 Vision on images.")
    _set_towers(model, encoder or fusion, fusion and head)
    leaves = "|".join(attention + [*_MLP, "fc1", "fc2"] * mlp)
    # transformers numbers both kinds of text layer together. Every fifth, from 3, attends to the image.
    blocks = [r"language_model\.layers\.\d*[0124-79]"] * decoder + [r"language_model\.layers\.\d*[38]"] * fusion
    blocks += [r"transformer\.layers\.\d+"] * encoder + [r"global_transformer\.layers\.\d+"] * fusion
    return rf".*\.({'|'.join(blocks)})\.\w+\.({leaves})" + "|lm_head" * (head and decoder)


def read_checkpointer(checkpointer: Section, ours: str) -> None:
    """Convert a checkpointer's folder into the key `ours`."""
    if (kind := checkpointer.component(_CHECKPOINTERS, "checkpointers")) is None:
        return
    folder = posixpath.normpath(checkpointer.take("checkpoint_dir", str))
    if kind == _META:
        if posixpath.basename(folder) == "original":
            folder = posixpath.dirname(folder) or "."
        checkpointer.differs(COMPONENT, f"ftkit reads transformers' files, not Meta's. It looks for them in {folder}.")
    checkpointer.set(ours, folder, "checkpoint_dir")
    files = checkpointer.peek("checkpoint_files")
    for file in [files.get("filename_format")] if isinstance(files, dict) else files if isinstance(files, list) else []:
        if not _USUAL_WEIGHTS.fullmatch(str(file)):
            checkpointer.refuse("checkpoint_files", f"ftkit reads a folder's safetensors files, and never {file}.")
            break
    checkpointer.only(
        "adapter_checkpoint",
        None,
        "is in torchtune's format. Convert it with ftkit from-torchtune; see lora.init_from.",
    )
    if ours == "model.path":
        checkpointer.carry("keep_last_n_checkpoints", "checkpoint.keep_last", int)
    checkpointer.ignore("checkpoint_files", "recipe_checkpoint", "output_dir", "model_type", "safe_serialization")
    checkpointer.finish()


def read_tokenizer(tokenizer: Section) -> None:
    """Convert `tokenizer`, of which only the length carries over."""
    written = tokenizer.take(COMPONENT, str)
    found = _IN_FAMILY.fullmatch(written)
    from_hub = re.fullmatch(r"torchtune\.modules\.[\w.]+\.HuggingFaceModelTokenizer", written)
    if not from_hub and not (found and re.search("tokenizer|transform", found["name"], re.IGNORECASE)):
        return tokenizer.abandon(f"{written} is not one of torchtune's tokenizers.")
    tokenizer.differs(
        COMPONENT,
        "ftkit uses the tokenizer and chat template in the model's folder, which may add text that torchtune's do not. "
        "ftkit data shows the result.",
    )
    if tokenizer.peek("max_seq_len") is None:
        tokenizer.differs("max_seq_len", "without one, ftkit cuts at 4,096 tokens or the model's limit, and says so.")
    tokenizer.carry("max_seq_len", "dataset.max_seq_len", int)
    if tokenizer.peek("prompt_template") in _OWN_TEMPLATES:
        tokenizer.ignore("prompt_template")
    tokenizer.only("prompt_template", None, "rewrites the chats. Write it as a Jinja file, for dataset.chat_template.")
    tokenizer.only("special_tokens_path", None, "changes the vocabulary. See dataset.added_tokens.")
    tokenizer.only("truncation_type", "right", "is not how ftkit cuts an example: it keeps the start.")
    tokenizer.ignore("path", "merges_file", "merges_path", "vocab_path", "image_size", "max_num_tiles")
    tokenizer.ignore("tokenizer_json_path", "tokenizer_config_json_path", "generation_config_path")
    tokenizer.finish()
