"""The checksum of a model's weights, whichever ranks read it."""

import shutil
from datetime import timedelta

import torch.distributed as dist

from ftkit.checkpoint.fingerprints import deal_by_size, weights_checksum
from ftkit.runtime.world import join_world


def test_ranks_read_equal_shares_although_large_tensors_come_at_regular_places():
    sizes = {f"{layer:02}.{part}": [2700, 1350, 52, 52, 10, 84, 1, 1][part] for layer in range(48) for part in range(8)}
    shares = deal_by_size(sizes, 8)
    loads = [sum(sizes[name] for name in share) for share in shares]
    assert sorted(name for share in shares for name in share) == sorted(sizes) and max(loads) < 1.01 * min(loads)


def _checksum_of(folders):
    with join_world("cpu", timedelta(minutes=1)) as world:
        return weights_checksum(folders[dist.get_rank()], world)


def test_each_copy_of_a_model_is_read_whole(cases, ranks, tmp_path):
    base, expected = cases.model("llama"), weights_checksum(cases.model("llama"))
    assert ranks.run(2, _checksum_of, [base, base]) == [expected, expected]
    copy = shutil.copytree(base, tmp_path / "copy")
    assert ranks.run(2, _checksum_of, [base, copy]) == [expected, expected]
    content = bytearray((copy / "model.safetensors").read_bytes())
    content[-3] ^= 1
    (copy / "model.safetensors").write_bytes(content)
    assert ranks.run(2, _checksum_of, [base, copy]) == [expected, weights_checksum(copy)] != [expected, expected]
