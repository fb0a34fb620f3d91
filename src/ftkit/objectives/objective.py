"""`Objective`, the base class of what a run minimises."""

import abc
import inspect
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from torch import Tensor

from ftkit.batch import Batch
from ftkit.data.example import Example
from ftkit.data.prepare import Data
from ftkit.models.network import Network, Outputs
from ftkit.objectives.context import FrozenModel, RunContext, Setup
from ftkit.plan.workload import Workload


class Objective(abc.ABC):
    """A loss, as sums over micro-batches and one divisor for the whole step. Only `count` and `loss` are required.

    The methods stand in the order in which a run calls them. The class methods come before any weight is read, also
    in `ftkit prepare` and `ftkit plan`, and refuse a run by raising `UserError`. Then the class is built, with no
    argument or with a `RunContext`. Every rank makes every call.
    """

    model_dropout: ClassVar[bool] = True  # False turns the base model's own dropout off
    trains_head: ClassVar[bool] = False  # True loads a sequence classifier, with one output unless the data has labels
    config_sections: ClassVar[tuple[str, ...]] = ()  # those that it reads under any recipe, such as "dpo"
    # Set this to False if `open_step` neither runs the model nor keeps state. Each step is then opened and packed
    # while the device runs the one before.
    opens_with_model: bool = True
    updates_each_step: int = 1  # optimizer updates, each after a forward and a backward pass on the same examples
    # What `ftkit plan` traces in its place: an objective with the same memory, which needs no generated answers.
    traced_as: ClassVar["type[Objective] | None"] = None
    metrics: ClassVar[tuple[str, ...]] = ()  # its validation figures, of which higher is better, for `eval.select`

    @classmethod
    def check(cls, setup: Setup) -> None:
        """Refuse a config or a model that the objective cannot train. The data has not been read yet."""

    @classmethod
    def frozen_models(cls, setup: Setup) -> Sequence[FrozenModel]:
        """Return the other models to load. They arrive in `context.frozen`."""
        return ()

    @classmethod
    def check_data(cls, setup: Setup, data: Data) -> None:
        """Refuse data that the objective cannot train on. `data.train[index]` is an `Example`."""

    @classmethod
    def workload(cls, setup: Setup, work: Workload) -> Workload:
        """Return what the planner should provide for, given `work`, which was measured on the data.

        Raise its lengths if `open_step` makes examples longer, and its `held_bytes` for memory beside the models.
        """
        return work

    def open_step(self, examples: Mapping[int, Example], epoch: int | None) -> Mapping[int, Example]:
        """Turn a step's rows, by their index in the data, into the examples that it trains on.

        It may change, add or drop examples, and must return the same on every rank. `epoch` is None in validation.
        """
        return examples

    @abc.abstractmethod
    def count(self, examples: Sequence[Example]) -> int:
        """Return the divisor of a whole step's sums, such as its number of supervised tokens."""

    def prepare(self, batch: Batch, network: Network) -> Batch:
        """Work on a micro-batch before its forward pass. `batch.with_extras` carries tensors on to `loss`."""
        return batch

    @abc.abstractmethod
    def loss(self, outputs: Outputs, batch: Batch) -> dict[str, Tensor]:
        """Return scalar sums over one micro-batch, which may be empty: `loss`, to minimise, and any others to log.

        Sums, not means, keep the result independent of how a step is split into micro-batches and ranks.
        """

    def close_step(self, means: Mapping[str, float]) -> None:
        """Learn from a step that has been applied. `means` are its sums over all ranks, divided by its count.

        It is called after each of `updates_each_step`. State that changes only here is exact in every checkpoint. It
        must run no collective.
        """

    def step_figures(self) -> Mapping[str, float]:
        """Return numbers to log of the step that has just been applied, which need no sum over the ranks."""
        return {}

    def step_records(self) -> Mapping[str, Sequence[Mapping[str, Any]]]:
        """Return that step's lines for `answers.jsonl` and `rollouts.jsonl`, by those names. Rank 0's are written."""
        return {}

    def validate(self, examples: Mapping[int, Example]) -> Mapping[str, float] | None:
        """Return the figures of all the validation examples, `loss` among them, or None for the means of `loss`."""
        return None

    def state_dict(self) -> Mapping[str, Tensor]:
        """Return the tensors to keep in a checkpoint. Of a tensor that is no DTensor, rank 0's copy is kept.

        After a signal, another thread calls this while a step is running.
        """
        return {}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        """Take back a checkpoint's tensors, which are on the host. DTensors have already been filled in place."""


def build_objective(kind: type[Objective], context: RunContext) -> Objective:
    """Build an objective, with `context` if its constructor takes an argument."""
    build: Any = kind
    parameters = list(inspect.signature(kind).parameters.values())
    takes_context = parameters and (parameters[0].name == "context" or parameters[0].default is inspect.Parameter.empty)
    return build(context) if takes_context else build()


def overrides(objective: Objective, method: str) -> bool:
    """Return whether an objective has its own version of one of `Objective`'s methods."""
    return getattr(type(objective), method) is not getattr(Objective, method)
