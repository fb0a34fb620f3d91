"""A compiled run that fails if anything compiles after the warm-up, or a kernel gets mixed dtypes."""

import contextlib

import pytest
import torch

from ftkit.parallel.compilation import compiled_graphs, failed_guards
from ftkit.train import compiling
from tests.support import dtypes
from tests.support.cases import Result, run_ftkit


def run_compiled(overrides, inductor):
    """The graphs that the warm-up made, the graph breaks, and the kernels whose dtypes were checked."""
    torch._dynamo.reset()
    torch._dynamo.utils.counters.clear()
    dtypes.checked.clear()
    after_warm_up = []
    with pytest.MonkeyPatch.context() as patch, torch._dynamo.config.patch(fail_on_recompile_limit_hit=True):
        warm_up = compiling._warm_up
        patch.setattr(compiling, "_warm_up", lambda *args: (warm_up(*args), after_warm_up.append(compiled_graphs())))
        with contextlib.nullcontext() if inductor else torch.compiler.set_stance(force_backend=dtypes.backend):
            run_ftkit(overrides)
    assert after_warm_up == [compiled_graphs()], failed_guards()
    return compiled_graphs(), list(torch._dynamo.utils.counters["graph_break"]), set(dtypes.checked)


def train_compiled(cases, family, size, *overrides, rows=None, inductor=False):
    folder = cases.fresh_path()
    words = cases.overrides(family, "train.compile=true", f"output_dir={folder}", *overrides, rows=rows)
    graphs, breaks, kernels = cases.ranks.run(size, run_compiled, words, inductor)[0]
    result = Result(folder)
    assert graphs > 0 and set(result.column("compiled_graphs")) == {graphs}
    assert inductor or {"aten::addmm", "ftkit::eager_attention", "aten::mm"} <= kernels
    return result, breaks
