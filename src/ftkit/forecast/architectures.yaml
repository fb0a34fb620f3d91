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
