"""What test ranks would each import. They are forked from a process that has imported this."""

import gc

import peft  # noqa: F401
import torch._functorch.aot_autograd
import torch._inductor.compile_fx  # noqa: F401
import transformers

import ftkit.train.assembly  # noqa: F401
import tests.support.compiled  # noqa: F401

for name in ("LlamaForCausalLM", "Llama4ForConditionalGeneration", "MixtralForCausalLM", "AutoTokenizer"):
    getattr(transformers, name)
gc.set_threshold(100_000)  # each full collection walks through all of torch
