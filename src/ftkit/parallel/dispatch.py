"""Expert parallelism's all-to-all dispatch and combine: tokens go to the rank that owns their expert, and back."""

from collections.abc import Callable

import torch
from torch import Tensor

from ftkit.runtime.collectives import Group


def dispatch_to_owners(ep: Group, rows: Tensor, counts: Tensor) -> tuple[Tensor, Tensor, Callable[[Tensor], Tensor]]:
    """Send each row to its expert's rank, and return the rows that this rank's experts must compute.

    `rows` is [n, hidden], sorted by expert, and `counts` is [experts]. The results are the received rows [m, hidden],
    sorted by local expert; their counts [local experts], on the host; and `combine`, which sends the outputs [m,
    hidden] back. Sizes are exact, so no token is dropped or padded.
    """
    outgoing = counts.view(ep.size, -1)
    incoming = ep.all_to_all(outgoing, [1] * ep.size, [1] * ep.size)
    on_host = torch.stack([outgoing, incoming]).cpu()  # the layer's one wait for the device
    sent, received = on_host.sum(2).tolist()
    # Rows arrive by sender, and the grouped matmul wants them by expert.
    experts = torch.arange(incoming.shape[1], device=rows.device).repeat(ep.size)
    order = experts.repeat_interleave(incoming.flatten(), output_size=sum(received)).argsort(stable=True)

    def combine(results: Tensor) -> Tensor:
        return ep.all_to_all(results.index_select(0, order.argsort()), received, sent)

    return ep.all_to_all(rows, sent, received).index_select(0, order), on_host[1].sum(0), combine
