"""`ftkit run` on the CPU, with each graph also compiled for an H100 that is not there. It needs torch's CUDA build.

    python -m tests.support.fake_h100 REPORT.json KEY=VALUE...

Inductor gets a copy of each graph whose tensors are fake and on `cuda`, and Triton builds its kernels down to machine
code. The run itself goes on with the uncompiled graph, and its attention returns zeros. So this shows which kernels a
GPU would launch and what the graphs are guarded on, and nothing about numbers, CUDA graphs or NCCL.

The report has an entry for each graph, with its generated `source`. This patches torch, so it runs by itself.
"""

import contextlib
import copy
import dataclasses
import json
import re
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
import triton
from torch._dynamo.device_interface import CudaInterface
from torch._functorch.aot_autograd import make_boxed_func
from torch._inductor import compile_fx
from torch._inductor.fx_passes import pad_mm
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from torch.nn.attention import varlen
from torch.utils._pytree import tree_map_only
from torch.utils._triton import has_triton
from triton.backends.compiler import GPUTarget

from ftkit.cli.run import run_recipe
from ftkit.config.compose import compose
from ftkit.kernels.attention.backends import BACKENDS
from ftkit.runtime.device import cpu_as_accelerator

CUDA = torch.device("cuda", 0)
H100 = SimpleNamespace(
    name="NVIDIA H100 80GB HBM3",
    gcnArchName="NVIDIA H100 80GB HBM3",
    major=9,
    minor=0,
    total_memory=80 * 2**30,
    L2_cache_size=50 * 2**20,
    multi_processor_count=132,
    regs_per_multiprocessor=2**16,
    max_threads_per_multi_processor=2048,
    max_threads_per_block=1024,
    warp_size=32,
    shared_memory_per_block=48 * 2**10,
    shared_memory_per_block_optin=227 * 2**10,
    shared_memory_per_multiprocessor=228 * 2**10,
)
# A graph must hold for each of these. torch compiles 0 and 1 apart, and 32-bit indices end somewhere above the last.
TOKEN_COUNTS = (2, 3, 7, 8, 33, 64, 1000, 4097, 32768)


def _returning(value):
    return lambda *_, **__: value


def _build_one_configuration(autotuner, *_, **__):
    """Build a Triton kernel without loading it, which would take a driver."""
    if autotuner.configs:  # else an earlier graph had the same kernel
        autotuner.configs = autotuner.configs[:1]
        autotuner._precompile_worker()


@contextlib.contextmanager
def _an_h100_is_present():
    answers = {
        "torch.cuda.is_available": True,
        "torch.cuda.is_bf16_supported": True,
        "torch.cuda.device_count": 1,
        "torch.cuda.current_device": 0,
        "torch.cuda.get_device_name": H100.name,
        "torch.cuda.get_device_capability": (H100.major, H100.minor),
        "torch.cuda.get_device_properties": H100,
        "torch.cuda.get_rng_state": torch.get_rng_state(),
        "torch.cuda.set_rng_state": None,
        "torch.cuda._lazy_init": None,
        "torch.cuda._exchange_device": 0,
        "torch.cuda._maybe_exchange_device": 0,
        "torch._subclasses.fake_tensor.init_gpu_context": None,
        "torch._inductor.runtime.triton_helpers.set_driver_to_gpu": None,
    }
    # Dynamo's view of the device took its functions from torch.cuda at import.
    interface = {"is_available": True, "get_compute_capability": 90, "get_device_properties": H100}
    with contextlib.ExitStack() as patches:
        for name, answer in answers.items():
            patches.enter_context(mock.patch(name, _returning(answer)))
        for name, answer in interface.items():
            patches.enter_context(mock.patch.object(CudaInterface, name, _returning(answer)))
        patches.enter_context(mock.patch.object(CudaInterface.Worker, "get_device_properties", _returning(H100)))
        patches.enter_context(mock.patch.object(CachingAutotuner, "precompile", _build_one_configuration))
        patches.callback(has_triton.cache_clear)
        has_triton.cache_clear()
        yield


def _give_triton_a_driver():
    limits = {"max_shared_mem": H100.shared_memory_per_block_optin, "multiprocessor_count": H100.multi_processor_count}
    driver = SimpleNamespace(
        get_current_target=_returning(GPUTarget("cuda", 90, H100.warp_size)),
        get_current_device=_returning(0),
        get_active_torch_device=_returning(CUDA),
        utils=SimpleNamespace(get_device_properties=_returning(limits)),
    )
    triton.runtime.driver.set_active(driver)


def _consider_padding_matmuls():
    """Inductor's `pad_mm` pass looks only at CUDA tensors, before the graph is copied, and it can add guards.

    It gets to ask its questions about the sizes here. It then pads nothing, since it would time both ways first.
    """
    is_compute_bound = pad_mm.is_mm_compute_bound

    def ask_and_decline(*sizes):
        with _an_h100_is_present():
            bool(is_compute_bound(*sizes))
        return False

    pad_mm.check_device = pad_mm.has_triton = _returning(True)
    pad_mm.utils.get_device_tflops, pad_mm.utils.get_gpu_dram_gbps = _returning(989), _returning(3350)
    pad_mm.is_mm_compute_bound = ask_and_decline


def _allow_flash_attention_on_the_cpu():
    def zeros_for(operator):
        return lambda *args, **kwargs: tuple(each.zero_() for each in operator._abstract_fn(*args, **kwargs))

    for operator in (varlen._varlen_attn, varlen._varlen_attn_backward):
        operator.register_kernel("cpu", zeros_for(operator))
    BACKENDS["flash"] = dataclasses.replace(BACKENDS["flash"], devices=None)


def _on_cuda(values, fake_mode):
    """`values` with each tensor and each device replaced by a fake one on the GPU."""

    def move(tensor):
        with fake_mode, torch._dispatch.python.enable_python_dispatcher():
            return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=CUDA)

    return tree_map_only(torch.device, _returning(CUDA), tree_map_only(torch.Tensor, move, values))


def _graph_on_cuda(module, fake_mode):
    moved = torch.fx.GraphModule(module, copy.deepcopy(module.graph))
    moved.meta.update(module.meta)
    for node in moved.graph.nodes:
        node.args, node.kwargs = _on_cuda((node.args, node.kwargs), fake_mode)
        if "val" in node.meta:
            node.meta["val"] = _on_cuda(node.meta["val"], fake_mode)
    for name, subgraph in list(moved.named_children()):
        setattr(moved, name, _graph_on_cuda(subgraph, fake_mode))
    moved.recompile()
    return moved


def _guards_on_the_token_count(shape_env):
    """The guards that some number of tokens would fail. Every symbolic size counts tokens or examples."""
    guards = [guard.expr for guard in shape_env.guards]
    return [
        str(guard)
        for guard in guards
        if not all(guard.subs(dict.fromkeys(guard.free_symbols, count)) for count in TOKEN_COUNTS)
    ]


def _describe(source, options, shape_env):
    calls = source[source.index("async_compile.wait(") : source.index("def benchmark_compiled_module")]
    code = "\n".join(line for line in calls.splitlines() if not line.lstrip().startswith("#"))
    return {
        "pass": "backward" if options.get("is_backward") else "inference" if options.get("is_inference") else "forward",
        "triton_kernels": len(re.findall(r"^\s+triton_\w+\.run\(", code, re.MULTILINE)),
        "library_kernels": len(re.findall(r"\b(?:extern_kernels|torch\.ops)\.[\w.]+\(", code)),
        "symbolic_sizes": len(shape_env.var_to_range),
        "guards": _guards_on_the_token_count(shape_env),
        "source": source,
    }


def _compile_for_an_h100(graphs):
    """From now on `torch.compile` appends each graph's description to `graphs`, and returns it uncompiled."""

    def inner_compile(module, inputs, **options):
        fake_mode = torch._guards.detect_fake_mode(inputs)
        with _an_h100_is_present(), mock.patch("torch._inductor.output_code.CompiledFxGraph.post_compile"):
            moved = _graph_on_cuda(module, fake_mode)
            compiled = compile_fx.compile_fx_inner(moved, _on_cuda(list(inputs), fake_mode), **options)
        graphs.append(_describe(compiled.source_code, options, fake_mode.shape_env))
        return make_boxed_func(module.forward)

    whole_compile = compile_fx.compile_fx
    # With options, compile_fx calls itself once more, and passes on the inner compiler wrapped in those options.
    compile_fx.compile_fx = lambda *args, **kwargs: whole_compile(*args, **{"inner_compile": inner_compile} | kwargs)
    torch._inductor.config.compile_threads = 1  # other processes would not see the patches
    torch._inductor.config.use_static_cuda_launcher = False
    torch._inductor.config.fx_graph_cache = torch._functorch.config.enable_autograd_cache = False


def main(report, *overrides):
    graphs = []
    _give_triton_a_driver()
    _consider_padding_matmuls()
    _allow_flash_attention_on_the_cpu()
    _compile_for_an_h100(graphs)
    as_on_a_gpu = ["model.dtype=bfloat16", "model.attention=flash", "train.compile=true"]
    with cpu_as_accelerator():
        run_recipe(compose(["device=cpu", "train.self_check=off", *as_on_a_gpu, *overrides]))
    Path(report).write_text(json.dumps(graphs))


if __name__ == "__main__":
    main(*sys.argv[1:])
