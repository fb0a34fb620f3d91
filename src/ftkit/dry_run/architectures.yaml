# The sizes of the presets' models, by hub id, so that a run can be planned without a download or a licence.
# Each entry is the part of a config.json that decides shapes. A real run always reads the model's own file.
HuggingFaceTB/SmolLM2-135M-Instruct:
  model_type: llama
  dtype: bfloat16
  hidden_size: 576
  intermediate_size: 1536
  num_hidden_layers: 30
  num_attention_heads: 9
  num_key_value_heads: 3
  vocab_size: 49152
  max_position_embeddings: 8192
  tie_word_embeddings: true

meta-llama/Llama-3.1-8B-Instruct:
  model_type: llama
  dtype: bfloat16
  hidden_size: 4096
  intermediate_size: 14336
  num_hidden_layers: 32
  num_attention_heads: 32
  num_key_value_heads: 8
  vocab_size: 128256
  max_position_embeddings: 131072
  tie_word_embeddings: false

meta-llama/Llama-3.1-70B-Instruct:
  model_type: llama
  dtype: bfloat16
  hidden_size: 8192
  intermediate_size: 28672
  num_hidden_layers: 80
  num_attention_heads: 64
  num_key_value_heads: 8
  vocab_size: 128256
  max_position_embeddings: 131072
  tie_word_embeddings: false

meta-llama/Llama-4-Scout-17B-16E-Instruct:
  model_type: llama4
  architectures: [Llama4ForConditionalGeneration]
  dtype: bfloat16
  tie_word_embeddings: false
  text_config:
    hidden_size: 5120
    intermediate_size: 8192
    intermediate_size_mlp: 16384
    num_hidden_layers: 48
    num_attention_heads: 40
    num_key_value_heads: 8
    head_dim: 128
    num_local_experts: 16
    num_experts_per_tok: 1
    interleave_moe_layer_step: 1
    attention_chunk_size: 8192
    no_rope_layer_interval: 4
    use_qk_norm: true
    vocab_size: 202048
    max_position_embeddings: 10485760
  vision_config:
    hidden_size: 1408
    intermediate_size: 5632
    num_hidden_layers: 34
    num_attention_heads: 16
    image_size: 336
    patch_size: 14
    projector_input_dim: 4096
    projector_output_dim: 4096
    vision_output_dim: 4096

Qwen/Qwen2.5-7B-Instruct:
  model_type: qwen2
  dtype: bfloat16
  hidden_size: 3584
  intermediate_size: 18944
  num_hidden_layers: 28
  num_attention_heads: 28
  num_key_value_heads: 4
  vocab_size: 152064
  max_position_embeddings: 32768
  tie_word_embeddings: false

Qwen/Qwen3-8B:
  model_type: qwen3
  dtype: bfloat16
  hidden_size: 4096
  intermediate_size: 12288
  num_hidden_layers: 36
  num_attention_heads: 32
  num_key_value_heads: 8
  head_dim: 128
  vocab_size: 151936
  max_position_embeddings: 40960
  tie_word_embeddings: false

Qwen/Qwen3-30B-A3B:
  model_type: qwen3_moe
  dtype: bfloat16
  hidden_size: 2048
  moe_intermediate_size: 768
  num_hidden_layers: 48
  num_attention_heads: 32
  num_key_value_heads: 4
  head_dim: 128
  num_experts: 128
  num_experts_per_tok: 8
  norm_topk_prob: true
  vocab_size: 151936
  max_position_embeddings: 40960
  tie_word_embeddings: false

mistralai/Mistral-7B-Instruct-v0.3:
  model_type: mistral
  dtype: bfloat16
  hidden_size: 4096
  intermediate_size: 14336
  num_hidden_layers: 32
  num_attention_heads: 32
  num_key_value_heads: 8
  sliding_window: null
  vocab_size: 32768
  max_position_embeddings: 32768
  tie_word_embeddings: false

mistralai/Mixtral-8x7B-Instruct-v0.1:
  model_type: mixtral
  dtype: bfloat16
  hidden_size: 4096
  intermediate_size: 14336
  num_hidden_layers: 32
  num_attention_heads: 32
  num_key_value_heads: 8
  num_local_experts: 8
  num_experts_per_tok: 2
  vocab_size: 32000
  max_position_embeddings: 32768
  tie_word_embeddings: false

google/gemma-2-9b-it:
  model_type: gemma2
  dtype: bfloat16
  hidden_size: 3584
  intermediate_size: 14336
  num_hidden_layers: 42
  num_attention_heads: 16
  num_key_value_heads: 8
  head_dim: 256
  sliding_window: 4096
  attn_logit_softcapping: 50.0
  final_logit_softcapping: 30.0
  vocab_size: 256000
  max_position_embeddings: 8192
  tie_word_embeddings: true

google/gemma-3-4b-it:
  model_type: gemma3
  architectures: [Gemma3ForConditionalGeneration]
  dtype: bfloat16
  mm_tokens_per_image: 256
  text_config:
    hidden_size: 2560
    intermediate_size: 10240
    num_hidden_layers: 34
    num_attention_heads: 8
    num_key_value_heads: 4
    head_dim: 256
    sliding_window: 1024
    vocab_size: 262208
    max_position_embeddings: 131072
  vision_config:
    hidden_size: 1152
    intermediate_size: 4304
    num_hidden_layers: 27
    num_attention_heads: 16
    image_size: 896
    patch_size: 14
    vision_use_head: false

microsoft/Phi-3-mini-4k-instruct:
  model_type: phi3
  dtype: bfloat16
  hidden_size: 3072
  intermediate_size: 8192
  num_hidden_layers: 32
  num_attention_heads: 32
  num_key_value_heads: 32
  sliding_window: 2047
  vocab_size: 32064
  max_position_embeddings: 4096
  tie_word_embeddings: false

ibm-granite/granite-3.1-1b-a400m-instruct:
  model_type: granitemoe
  dtype: bfloat16
  hidden_size: 1024
  intermediate_size: 512
  num_hidden_layers: 24
  num_attention_heads: 16
  num_key_value_heads: 8
  num_local_experts: 32
  num_experts_per_tok: 8
  vocab_size: 49155
  max_position_embeddings: 131072
  tie_word_embeddings: true

openai/gpt-oss-20b:
  model_type: gpt_oss
  quantization_config: {quant_method: mxfp4}
  dtype: bfloat16
  hidden_size: 2880
  intermediate_size: 2880
  num_hidden_layers: 24
  num_attention_heads: 64
  num_key_value_heads: 8
  head_dim: 64
  num_local_experts: 32
  num_experts_per_tok: 4
  sliding_window: 128
  vocab_size: 201088
  max_position_embeddings: 131072
  tie_word_embeddings: false

answerdotai/ModernBERT-base:
  model_type: modernbert
  architectures: [ModernBertForMaskedLM]
  dtype: float32
  hidden_size: 768
  intermediate_size: 1152
  num_hidden_layers: 22
  num_attention_heads: 12
  global_attn_every_n_layers: 3
  local_attention: 128
  vocab_size: 50368
  max_position_embeddings: 8192
  tie_word_embeddings: true

HuggingFaceTB/SmolVLM-256M-Instruct:
  model_type: idefics3
  architectures: [Idefics3ForConditionalGeneration]
  dtype: bfloat16
  scale_factor: 4
  image_token_id: 49190
  tie_word_embeddings: false
  text_config:
    model_type: llama
    hidden_size: 576
    intermediate_size: 1536
    num_hidden_layers: 30
    num_attention_heads: 9
    num_key_value_heads: 3
    vocab_size: 49280
    pad_token_id: 2
    max_position_embeddings: 8192
  vision_config:
    hidden_size: 768
    intermediate_size: 3072
    num_hidden_layers: 12
    num_attention_heads: 12
    image_size: 512
    patch_size: 16

Qwen/Qwen3.5-0.8B: &qwen3_5
  model_type: qwen3_5
  architectures: [Qwen3_5ForConditionalGeneration]
  dtype: bfloat16
  tie_word_embeddings: true
  text_config: &qwen3_5_text
    hidden_size: 1024
    intermediate_size: 3584
    num_hidden_layers: 24
    num_attention_heads: 8
    num_key_value_heads: 2
    head_dim: 256
    full_attention_interval: 4
    linear_num_key_heads: 16
    linear_num_value_heads: 16
    linear_key_head_dim: 128
    linear_value_head_dim: 128
    vocab_size: 248320
    max_position_embeddings: 262144
  vision_config: {depth: 12, hidden_size: 768, intermediate_size: 3072, num_heads: 12, out_hidden_size: 1024}

Qwen/Qwen3.5-2B:
  <<: *qwen3_5
  text_config: {<<: *qwen3_5_text, hidden_size: 2048, intermediate_size: 6144}
  vision_config: &qwen_300m_vision
    {depth: 24, hidden_size: 1024, intermediate_size: 4096, num_heads: 16, out_hidden_size: 2048}

Qwen/Qwen3.5-4B:
  <<: *qwen3_5
  text_config: &qwen3_5_4b_text
    <<: *qwen3_5_text
    hidden_size: 2560
    intermediate_size: 9216
    num_hidden_layers: 32
    num_attention_heads: 16
    num_key_value_heads: 4
    linear_num_value_heads: 32
  vision_config: {<<: *qwen_300m_vision, out_hidden_size: 2560}

Qwen/Qwen3.5-9B:
  <<: *qwen3_5
  tie_word_embeddings: false
  text_config: {<<: *qwen3_5_4b_text, hidden_size: 4096, intermediate_size: 12288}
  vision_config: &qwen_400m_vision
    {depth: 27, hidden_size: 1152, intermediate_size: 4304, num_heads: 16, out_hidden_size: 4096}

Qwen/Qwen3.5-27B: &qwen3_5_27b
  <<: *qwen3_5
  tie_word_embeddings: false
  text_config:
    <<: *qwen3_5_text
    hidden_size: 5120
    intermediate_size: 17408
    num_hidden_layers: 64
    num_attention_heads: 24
    num_key_value_heads: 4
    linear_num_value_heads: 48
  vision_config: {<<: *qwen_400m_vision, out_hidden_size: 5120}

Qwen/Qwen3.6-27B: *qwen3_5_27b

Qwen/Qwen3.5-35B-A3B: &qwen3_5_moe
  model_type: qwen3_5_moe
  architectures: [Qwen3_5MoeForConditionalGeneration]
  dtype: bfloat16
  tie_word_embeddings: false
  text_config: &qwen3_5_moe_text
    hidden_size: 2048
    moe_intermediate_size: 512
    shared_expert_intermediate_size: 512
    num_experts: 256
    num_experts_per_tok: 8
    num_hidden_layers: 40
    num_attention_heads: 16
    num_key_value_heads: 2
    head_dim: 256
    full_attention_interval: 4
    linear_num_key_heads: 16
    linear_num_value_heads: 32
    linear_key_head_dim: 128
    linear_value_head_dim: 128
    vocab_size: 248320
    max_position_embeddings: 262144
  vision_config: {<<: *qwen_400m_vision, out_hidden_size: 2048}

Qwen/Qwen3.6-35B-A3B: *qwen3_5_moe

Qwen/Qwen3.5-122B-A10B:
  <<: *qwen3_5_moe
  text_config:
    <<: *qwen3_5_moe_text
    hidden_size: 3072
    moe_intermediate_size: 1024
    shared_expert_intermediate_size: 1024
    num_hidden_layers: 48
    num_attention_heads: 32
    linear_num_value_heads: 64
  vision_config: {<<: *qwen_400m_vision, out_hidden_size: 3072}

Qwen/Qwen3-VL-2B-Instruct: &qwen3_vl
  model_type: qwen3_vl
  architectures: [Qwen3VLForConditionalGeneration]
  dtype: bfloat16
  tie_word_embeddings: true
  text_config: &qwen3_vl_text
    hidden_size: 2048
    intermediate_size: 6144
    num_hidden_layers: 28
    num_attention_heads: 16
    num_key_value_heads: 8
    head_dim: 128
    vocab_size: 151936
    max_position_embeddings: 262144
  vision_config: {<<: *qwen_300m_vision, deepstack_visual_indexes: [5, 11, 17]}

Qwen/Qwen3-VL-4B-Instruct:
  <<: *qwen3_vl
  text_config: &qwen3_vl_4b_text
    {<<: *qwen3_vl_text, hidden_size: 2560, intermediate_size: 9728, num_hidden_layers: 36, num_attention_heads: 32}
  vision_config: {<<: *qwen_300m_vision, out_hidden_size: 2560, deepstack_visual_indexes: [5, 11, 17]}

Qwen/Qwen3-VL-8B-Instruct:
  <<: *qwen3_vl
  tie_word_embeddings: false
  text_config: {<<: *qwen3_vl_4b_text, hidden_size: 4096, intermediate_size: 12288}
  vision_config: {<<: *qwen_400m_vision, deepstack_visual_indexes: [8, 16, 24]}

Qwen/Qwen3-VL-30B-A3B-Instruct:
  model_type: qwen3_vl_moe
  architectures: [Qwen3VLMoeForConditionalGeneration]
  dtype: bfloat16
  tie_word_embeddings: false
  text_config:
    <<: *qwen3_vl_text
    moe_intermediate_size: 768
    num_experts: 128
    num_experts_per_tok: 8
    num_hidden_layers: 48
    num_attention_heads: 32
    num_key_value_heads: 4
  vision_config: {<<: *qwen_400m_vision, out_hidden_size: 2048, deepstack_visual_indexes: [8, 16, 24]}

Qwen/Qwen2.5-VL-7B-Instruct:
  model_type: qwen2_5_vl
  architectures: [Qwen2_5_VLForConditionalGeneration]
  dtype: bfloat16
  tie_word_embeddings: false
  text_config:
    hidden_size: 3584
    intermediate_size: 18944
    num_hidden_layers: 28
    num_attention_heads: 28
    num_key_value_heads: 4
    rope_parameters: {rope_type: default, rope_theta: 1000000.0, mrope_section: [16, 24, 24]}
    vocab_size: 152064
    max_position_embeddings: 128000
  vision_config: {depth: 32, hidden_size: 1280, intermediate_size: 3420, num_heads: 16, out_hidden_size: 3584}

google/gemma-4-E2B-it: &gemma4_small
  model_type: gemma4
  architectures: [Gemma4ForConditionalGeneration]
  dtype: bfloat16
  tie_word_embeddings: true
  text_config: &gemma4_small_text
    hidden_size: 1536
    intermediate_size: 6144
    use_double_wide_mlp: true
    hidden_size_per_layer_input: 256
    num_hidden_layers: 35
    num_kv_shared_layers: 20
    layer_types: [
      &local sliding_attention, *local, *local, *local, &global full_attention,
      *local, *local, *local, *local, *global, *local, *local, *local, *local, *global,
      *local, *local, *local, *local, *global, *local, *local, *local, *local, *global,
      *local, *local, *local, *local, *global, *local, *local, *local, *local, *global]
    num_attention_heads: 8
    num_key_value_heads: 1
    head_dim: 256
    global_head_dim: 512
    sliding_window: 512
    final_logit_softcapping: 30.0
    vocab_size: 262144
    max_position_embeddings: 131072
  vision_config:
    hidden_size: 768
    intermediate_size: 3072
    num_hidden_layers: 16
    num_attention_heads: 12
    num_key_value_heads: 12
    head_dim: 64
    use_clipped_linears: true
  audio_config: {}  # transformers' defaults

google/gemma-4-E4B-it:
  <<: *gemma4_small
  text_config:
    <<: *gemma4_small_text
    hidden_size: 2560
    intermediate_size: 10240
    use_double_wide_mlp: false
    num_hidden_layers: 42
    num_kv_shared_layers: 18
    layer_types: null  # every sixth layer is global
    num_key_value_heads: 2

google/gemma-4-31B-it: &gemma4_large
  model_type: gemma4
  architectures: [Gemma4ForConditionalGeneration]
  dtype: bfloat16
  tie_word_embeddings: true
  text_config: &gemma4_large_text
    hidden_size: 5376
    intermediate_size: 21504
    hidden_size_per_layer_input: 0
    num_hidden_layers: 60
    num_attention_heads: 32
    num_key_value_heads: 16
    num_global_key_value_heads: 4
    attention_k_eq_v: true
    head_dim: 256
    global_head_dim: 512
    sliding_window: 1024
    use_bidirectional_attention: vision
    final_logit_softcapping: 30.0
    vocab_size: 262144
    max_position_embeddings: 262144
  vision_config:
    hidden_size: 1152
    intermediate_size: 4304
    num_hidden_layers: 27
    num_attention_heads: 16
    num_key_value_heads: 16
    head_dim: 72
    standardize: true

google/gemma-4-26B-A4B-it:
  <<: *gemma4_large
  text_config:
    <<: *gemma4_large_text
    hidden_size: 2816
    intermediate_size: 2112
    enable_moe_block: true
    moe_intermediate_size: 704
    num_experts: 128
    top_k_experts: 8
    num_hidden_layers: 30
    num_attention_heads: 16
    num_key_value_heads: 8
    num_global_key_value_heads: 2

google/gemma-4-12B-it:
  model_type: gemma4_unified
  architectures: [Gemma4UnifiedForConditionalGeneration]
  dtype: bfloat16
  tie_word_embeddings: true
  text_config:
    <<: *gemma4_large_text
    hidden_size: 3840
    intermediate_size: 15360
    num_hidden_layers: 48
    num_attention_heads: 16
    num_key_value_heads: 8
    num_global_key_value_heads: 1
  vision_config: {}  # transformers' defaults
  audio_config: {}

LiquidAI/LFM2-1.2B: &lfm2
  model_type: lfm2
  dtype: bfloat16
  hidden_size: 2048
  intermediate_size: 8192
  block_auto_adjust_ff_dim: false
  num_hidden_layers: 16
  full_attn_idxs: [2, 5, 8, 10, 12, 14]
  num_attention_heads: 32
  num_key_value_heads: 8
  vocab_size: 65536
  max_position_embeddings: 128000
  tie_word_embeddings: true

LiquidAI/LFM2-350M: {<<: *lfm2, hidden_size: 1024, intermediate_size: 4608, num_attention_heads: 16}

nvidia/NVIDIA-Nemotron-Nano-9B-v2: &nemotron_h
  model_type: nemotron_h
  dtype: bfloat16
  hidden_size: 4480
  intermediate_size: 15680
  hybrid_override_pattern: M-M-M-MM-M-M-M*-M-M-M*-M-M-M-M*-M-M-M-M*-M-MM-M-M-M-M-M-
  num_attention_heads: 40
  num_key_value_heads: 8
  head_dim: 128
  mamba_num_heads: 128
  mamba_head_dim: 80
  n_groups: 8
  ssm_state_size: 128
  vocab_size: 131072
  max_position_embeddings: 131072
  tie_word_embeddings: false

nvidia/NVIDIA-Nemotron-3-Nano-30B-A3B-BF16:
  <<: *nemotron_h
  hidden_size: 2688
  intermediate_size: 1856
  moe_intermediate_size: 1856
  moe_shared_expert_intermediate_size: 3712
  n_routed_experts: 128
  num_experts_per_tok: 6
  hybrid_override_pattern: MEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEMEM*EMEMEMEME
  num_attention_heads: 32
  num_key_value_heads: 2
  mamba_num_heads: 64
  mamba_head_dim: 64
  max_position_embeddings: 262144

deepseek-ai/DeepSeek-V3:
  model_type: deepseek_v3
  quantization_config: {quant_method: fp8, fmt: e4m3, activation_scheme: dynamic, weight_block_size: [128, 128]}
  dtype: bfloat16
  hidden_size: 7168
  intermediate_size: 18432
  moe_intermediate_size: 2048
  n_routed_experts: 256
  n_shared_experts: 1
  num_experts_per_tok: 8
  num_hidden_layers: 61
  first_k_dense_replace: 3
  num_attention_heads: 128
  num_key_value_heads: 128
  q_lora_rank: 1536
  kv_lora_rank: 512
  qk_nope_head_dim: 128
  qk_rope_head_dim: 64
  v_head_dim: 128
  vocab_size: 129280
  max_position_embeddings: 163840
  tie_word_embeddings: false

zai-org/GLM-4.5-Air:
  model_type: glm4_moe
  dtype: bfloat16
  hidden_size: 4096
  intermediate_size: 10944
  moe_intermediate_size: 1408
  n_routed_experts: 128
  n_shared_experts: 1
  num_experts_per_tok: 8
  num_hidden_layers: 46
  first_k_dense_replace: 1
  num_attention_heads: 96
  num_key_value_heads: 8
  head_dim: 128
  attention_bias: true
  vocab_size: 151552
  max_position_embeddings: 131072
  tie_word_embeddings: false

zai-org/GLM-4.7-Flash:
  model_type: glm4_moe_lite
  dtype: bfloat16
  hidden_size: 2048
  intermediate_size: 10240
  moe_intermediate_size: 1536
  n_routed_experts: 64
  n_shared_experts: 1
  num_experts_per_tok: 4
  num_hidden_layers: 47
  num_attention_heads: 20
  num_key_value_heads: 20
  q_lora_rank: 768
  kv_lora_rank: 512
  qk_nope_head_dim: 192
  qk_rope_head_dim: 64
  v_head_dim: 256
  vocab_size: 154880
  max_position_embeddings: 202752
  tie_word_embeddings: false
