"""The CPU time of one trace of `ftkit plan`, with ftkit's cache of fake operators and with FakeTensorMode alone.

python benchmarks/plan_speed.py [KEY=VALUE...]
"""

import sys
import time
from typing import Any
from unittest import mock

from torch import Tensor
from torch.utils._pytree import tree_map_only

from ftkit.config.compose import compose
from ftkit.dry_run import shapes_only
from ftkit.dry_run.fakes import FakeOpCache
from ftkit.dry_run.job import describe_job, planned_world
from ftkit.dry_run.predict import predict


class TorchAlone(FakeOpCache):
    """Sends every operator through FakeTensorMode, which has a cache of its own."""

    def run(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        args, kwargs = tree_map_only(Tensor, self._as_fake, (args, kwargs))
        with self._mode:
            return operator(*args, **kwargs)


def main() -> None:
    config = compose(sys.argv[1:] or ["model=llama4_scout", "dataset.max_seq_len=4096"]).config
    job = describe_job(config, planned_world("auto", 8, 80))
    predict(job)  # the first trace pays for imports
    for name, kind in (("ftkit's cache", FakeOpCache), ("FakeTensorMode alone", TorchAlone)):
        with mock.patch.object(shapes_only, "FakeOpCache", kind):
            started = time.process_time()
            peak = predict(job).peak
        print(f"{name}: {time.process_time() - started:.1f} s, for a peak of {peak / 2**30:.2f} GiB", flush=True)


if __name__ == "__main__":
    main()
