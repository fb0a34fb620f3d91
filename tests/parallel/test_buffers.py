import json
import subprocess
import sys

import pytest
import torch

from ftkit.models.skeleton import build_skeleton
from tests.support.building import trainer_for
from tests.support.zoo import LISTED, tiny_model

# A device type of its own, with its own tensor type. Registering it cannot be undone, hence the subprocess.
SECOND_DEVICE = """
import json, torch
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend
from ftkit.parallel.buffers import copy_buffers

_setup_privateuseone_for_python_backend("toy")
library = torch.library.Library("aten", "IMPL")

def empty_strided(size, stride, dtype=None, **_):
    return torch._C._acc.create_empty_tensor(size, dtype)

def copy_from(source, target, non_blocking=False):
    target.held = source.clone()
    return target

library.impl("empty_strided", empty_strided, "PrivateUse1")
library.impl("_copy_from", copy_from, "PrivateUse1")

model = torch.nn.Sequential(torch.nn.Module(), torch.nn.Module())
shared = torch.tensor([1 / 3, 2 / 3], dtype=torch.float64)
model[0].register_buffer("frequencies", shared, persistent=False)
model[1].register_buffer("frequencies", shared, persistent=False)
model[1].register_buffer("counts", torch.tensor([7]))
try:
    shared.data = shared.to("toy:0")
    control = "worked"
except RuntimeError as error:
    control = str(error)
copy_buffers(model, torch.device("toy:0"))
print(json.dumps({
    "control": control,
    "buffers": {name: [each.device.type, str(each.dtype), each.held.tolist()] for name, each in model.named_buffers()},
    "shared": model[0].frequencies is model[1].frequencies,
    "persistent": list(model.state_dict(keep_vars=True)),
}))
"""


def test_buffers_reach_a_second_device_type_where_assigning_data_fails():
    done = subprocess.run([sys.executable, "-c", SECOND_DEVICE], capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    found = json.loads(done.stdout)
    assert "incompatible tensor type" in found.pop("control")
    assert found == {
        "buffers": {"0.frequencies": ["toy", "torch.float64", [1 / 3, 2 / 3]], "1.counts": ["toy", "torch.int64", [7]]},
        "shared": True,
        "persistent": ["1.counts"],
    }


@pytest.mark.parametrize("family", LISTED)
def test_a_skeleton_has_no_weights_and_the_real_buffers(family):
    real = tiny_model(family)
    skeleton = build_skeleton(type(real), real.config, torch.float32)
    assert all(parameter.is_meta for parameter in skeleton.parameters())
    torch.testing.assert_close(dict(skeleton.named_buffers()), dict(real.named_buffers()), rtol=0, atol=0)


def buffers_after_building(overrides):
    with trainer_for(overrides) as (trainer, _):
        model = trainer.network.model
        return {name: (each.dtype, each.tolist(), name in model.state_dict()) for name, each in model.named_buffers()}


@pytest.mark.parametrize(
    "layout",
    [
        "parallel.dp_shard=2",
        *(pytest.param(each, marks=pytest.mark.full) for each in ("parallel.tp=2", "parallel.cpu_offload=true")),
    ],
)
def test_bfloat16_leaves_rotary_buffers_exact_on_every_layout(cases, layout):
    expected = {name: (each.dtype, each.tolist(), False) for name, each in tiny_model("llama4").named_buffers()}
    assert torch.complex64 in {dtype for dtype, _, _ in expected.values()}
    for found in cases.ranks.run(2, buffers_after_building, cases.overrides("llama4", layout, "model.dtype=bfloat16")):
        assert {name: found[name] for name in expected} == expected
