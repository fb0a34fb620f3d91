"""What ftkit calls the settings of TRL, transformers' Trainer, PEFT and axolotl, or why it does not need them."""

from typing import Any

_RENAMED = {
    "model.path": "model_name_or_path model_name base_model base_model_name_or_path",
    "model.revision": "model_revision revision_of_model",
    "model.dtype": "bf16 torch_dtype bnb_4bit_compute_dtype",
    "model.attention": "attn_implementation flash_attention sdp_attention flex_attention xformers_attention",
    "model.quantization=nf4": "load_in_4bit bnb_4bit_quant_type quantization_config",
    "lora.rank": "r lora_r lora_rank",
    "lora.alpha": "lora_alpha",
    "lora.dropout": "lora_dropout",
    "lora.target_modules": "lora_target_modules lora_target_linear",
    "lora.modules_to_save": "lora_modules_to_save",
    "lora.use_dora": "peft_use_dora",
    "lora.use_rslora": "peft_use_rslora",
    "lora.experts": "target_parameters lora_target_parameters",
    "lora.init_from": "lora_model_dir",
    "dataset.path": "dataset_name train_dataset data_files train_file",
    "dataset.mix": "datasets",
    "dataset.name": "dataset_config",
    "dataset.split": "dataset_train_split",
    "dataset.val_split": "dataset_test_split",
    "dataset.val_path": "eval_dataset test_datasets validation_file",
    "dataset.val_fraction": "val_set_size test_size",
    "dataset.columns.text": "dataset_text_field",
    "dataset.max_seq_len": "max_length max_seq_length sequence_len cutoff_len block_size",
    "dataset.packing": "sample_packing padding_free",
    "dataset.train_on": "train_on_inputs assistant_only_loss completion_only_loss roles_to_train",
    "dataset.chat_template": "chat_template_path chat_template_jinja",
    "dataset.added_tokens": "special_tokens tokens",
    "dataset.transform": "formatting_func",
    "train.epochs": "num_train_epochs num_epochs",
    "train.drop_last": "dataloader_drop_last",
    "train.activation_checkpointing": "gradient_checkpointing",
    "train.activation_checkpointing=offload": "activation_offloading",
    "train.compile": "torch_compile",
    "optimizer.name": "optim",
    "optimizer.lr": "learning_rate",
    "optimizer.betas": "adam_beta1 adam_beta2",
    "optimizer.eps": "adam_epsilon",
    "optimizer.lora_plus_ratio": "loraplus_lr_ratio",
    "lr_scheduler.name": "lr_scheduler_type",
    "parallel.tp": "tensor_parallel_size",
    "parallel.cp": "context_parallel_size sequence_parallel_degree",
    "parallel.timeout_minutes": "ddp_timeout",
    "checkpoint.every_steps": "save_steps save_strategy saves_per_epoch",
    "checkpoint.keep_last": "save_total_limit",
    "checkpoint.keep_best": "load_best_model_at_end",
    "eval.every_steps": "eval_steps eval_strategy evaluation_strategy evals_per_epoch",
    "resume": "resume_from_checkpoint auto_resume_from_checkpoints",
    "seed": "data_seed",
    "wandb.project": "wandb_project",
    "wandb.entity": "wandb_entity",
    "wandb.name": "run_name wandb_name",
    "tensorboard.enabled": "use_tensorboard",
    "dpo.loss": "loss_type",
    "dpo.beta": "dpo_beta rl_beta",
    "mlm.mask_probability": "mlm_probability",
    "eval.select": "metric_for_best_model",
    "eval.patience": "early_stopping_patience",
    "grpo.rewards": "reward_funcs",
    "grpo.samples": "num_generations",
    "grpo.max_new_tokens": "max_completion_length",
    "grpo.updates": "num_iterations",
    "grpo.clip_high": "epsilon_high",
    "grpo.scale_advantages": "scale_rewards",
    "grpo.ratio": "importance_sampling_level",
    "grpo.mask_cut_off": "mask_truncated_completions",
    "recipe": "rl",
}
_BATCH_SIZE = (
    "Set train.global_batch_size, the examples in one optimizer step over all ranks: the batch size of a device × the "
    "accumulation steps × the devices. ftkit accumulates gradients by itself, in micro-batches that fit."
)
_EXPLAINED = {
    _BATCH_SIZE: "gradient_accumulation_steps per_device_train_batch_size micro_batch_size batch_size",
    "Training samples from the whole distribution, since cutting it off would bias the gradient.": "top_p top_k min_p",
    "ftkit generates with the model that it trains, so no server is needed.": "use_vllm vllm_mode",
    "Validation uses the micro-batches of training.": "per_device_eval_batch_size eval_batch_size",
    "ftkit trains in bfloat16 or float32, with no loss scaling. Set model.dtype.": "fp16",
    "ftkit quantises to four bits only, with model.quantization=nf4.": "load_in_8bit bnb_4bit_use_double_quant",
    "ftkit always trains LoRA. For QLoRA, set model.quantization=nf4.": "adapter use_peft peft_config task_type",
    "ftkit shards with FSDP2 where needed. See the parallel keys.": "deepspeed fsdp fsdp_config device_map",
    "ftkit logs every step, to the terminal and to metrics.jsonl.": "logging_steps logging_strategy",
    "Set wandb.project, or tensorboard.enabled=true.": "report_to",
    "ftkit packs examples without padding, so it is not needed.": "group_by_length pad_to_sequence_len",
    "ftkit tokenises once, on all cores, so it is not needed.": "dataloader_num_workers dataset_num_proc",
    "ftkit's loss is always fused, so it is not needed.": "use_liger_kernel cut_cross_entropy",
    "ftkit never runs a model's own code. It trains the architectures in transformers.": "trust_remote_code",
}
_KEYS = {theirs: f"ftkit calls it {ours}." for ours, names in _RENAMED.items() for theirs in names.split()}
_KEYS |= {theirs: advice for advice, names in _EXPLAINED.items() for theirs in names.split()}


def advice_for_key(name: str) -> str | None:
    """Return what to use in place of another tool's key, in whichever section it was put, or None."""
    return next(filter(None, map(_KEYS.get, reversed(name.split(".")))), None)


def advice_for_value(name: str, value: Any) -> str | None:
    """Return what to use in place of another tool's value for one of ftkit's keys, or None."""
    text = str(value).lower()
    if name == "optimizer.name" and ("bit" in text or "paged" in text):
        return "Use adamw: only the adapter has optimizer state, so quantising or paging it would save little memory."
    if name == "optimizer.name" and text.startswith("adamw_"):
        return "Use adamw, which is fused wherever the device allows."
    if name == "model.quantization" and text in ("4bit", "int4", "bnb", "true"):
        return "Use nf4."
    if name == "model.attention" and text.startswith("flash_attention"):
        return "Use flash."
    if name == "lr_scheduler.warmup_steps" and isinstance(value, float) and 0 < value < 1:
        return "For a share of the run, set lr_scheduler.warmup_ratio."
    return None
