"""What Inductor makes of the blocks for an H100. It needs the CUDA build of torch, and no GPU."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.support.cases import Result, make_row, write_rows
from tests.support.zoo import tiny_model

pytestmark = pytest.mark.skipif(torch.version.cuda is None, reason="needs the CUDA build of torch")

# The most kernels that a run's graphs may launch, each graph counted once: Inductor's own, and those of libraries
# (matmuls, attention, our operators). Lower a figure when a change saves kernels.
MOST_KERNELS = {
    # family, LoRA rank: graphs, Triton kernels, library kernels
    ("llama", 16): (3, 16, 36),
    ("llama", 4): (3, 16, 36),  # a side that is no multiple of 8 makes Inductor think of padding the matmul
    ("mixtral", 16): (3, 39, 42),
}
ROOT = Path(__file__).parents[2]
WIDTHS = {"hidden_size": 128, "intermediate_size": 256, "head_dim": 32, "max_position_embeddings": 1024}
LENGTHS = (600, 3, 64, 257)  # a step each


@pytest.fixture(scope="module", params=MOST_KERNELS, ids=lambda case: f"{case[0]}-rank{case[1]}")
def compiled(request, tmp_path_factory):
    """The case, the descriptions of its graphs, and its run."""
    (family, rank), folder = request.param, tmp_path_factory.mktemp("fake_h100")
    tiny_model(family, **WIDTHS).save_pretrained(folder / "model")
    rows = write_rows(folder / "rows.jsonl", [make_row(length, length - 1, length) for length in LENGTHS])
    keys = [f"model.path={folder / 'model'}", f"dataset.path={rows}", f"output_dir={folder / 'run'}"]
    keys += [f"lora.rank={rank}", "train.global_batch_size=1", "train.activation_checkpointing=false"]
    command = [sys.executable, "-m", "tests.support.fake_h100", folder / "graphs.json", *keys]
    done = subprocess.run(
        command, cwd=ROOT, capture_output=True, text=True, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    )
    assert done.returncode == 0, done.stderr[-6000:]
    return request.param, json.loads((folder / "graphs.json").read_text()), Result(folder / "run")


def test_the_kernels_do_not_multiply(compiled):
    case, graphs, _ = compiled
    found = (len(graphs), *(sum(graph[kind] for graph in graphs) for kind in ("triton_kernels", "library_kernels")))
    print(
        f"{case}: {found}",
        *(f"{each['pass']}: {each['triton_kernels']}, {each['library_kernels']}" for each in graphs),
        sep="\n",
    )
    assert all(0 < count <= most for count, most in zip(found, MOST_KERNELS[case], strict=True)), found


def test_no_graph_is_guarded_on_the_token_count(compiled):
    _, graphs, run = compiled
    assert all(graph["symbolic_sizes"] for graph in graphs)
    assert not {guard for graph in graphs for guard in graph["guards"]}
    assert len(set(run.column("compiled_graphs"))) == 1
