"""An answer is the one that its prompt gets alone from PEFT, with no cache: in any batch, and on any layout."""

import contextlib
from datetime import timedelta

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from ftkit.generation import cuda_graphs
from ftkit.generation.engine import Engine
from ftkit.generation.requests import Request, SamplingOptions
from ftkit.generation.sampling import gumbel_noise
from ftkit.runtime.seeds import derive_seed
from ftkit.runtime.world import join_world
from tests.support import oracle
from tests.support.building import trainer_for
from tests.support.cases import SHARDED, make_row
from tests.support.shipping import everyday, greedy
from tests.support.zoo import VOCABULARY, tiny_model

HEADER = make_row(18, 0, "header")["input_ids"]  # longer than the tiny windows and chunks
STEM = make_row(24, 0, "stem", HEADER)["input_ids"]
# Some are equal, some share more than the header, and one ends inside another.
PROMPTS = [make_row(length, 0, seed, HEADER)["input_ids"] for seed, length in enumerate((20, 25, 19, 61, 22))]
PROMPTS += [STEM, STEM, STEM[:21], make_row(30, 0, "branch", STEM[:22])["input_ids"]]
APART = [*PROMPTS[:4], [5], [7, 8, 9]]  # with no prefix in common
STOPS, LIMIT = range(0, VOCABULARY, 9), 12
FAST = ("llama4", "gemma2", "qwen3_5_text", "gpt_oss", "gemma4", "nemotron_h", "lfm2", "deepseek_v3", "phi3", "gpt2")


def requests_for(prompts, limit=LIMIT, stops=STOPS):
    return [Request(prompt, limit, lambda answer: answer[-1] in stops, row=row) for row, prompt in enumerate(prompts)]


@contextlib.contextmanager
def engine_for(overrides):
    with trainer_for(overrides) as (trainer, _), join_world("cpu", timedelta(minutes=1)) as world:
        yield Engine(trainer.network, world)


def answers(overrides, prompts, batch_size=4, options=None):
    with engine_for(overrides) as engine:
        return engine.generate(requests_for(prompts), options, batch_size)


def expected_answers(cases, family, prompts):
    model = oracle.load_adapted(cases.model(family), cases.adapter(family))
    return [greedy(model, prompt, LIMIT, STOPS) for prompt in prompts]


@pytest.mark.parametrize("family", everyday((*FAST, "mamba", "jamba", "bloom", "qwen3_5", "bamba"), 0, 1, 2, 10))
@pytest.mark.parametrize("prompts", [PROMPTS, APART], ids=["shared", "apart"])
def test_greedy_answers_are_pefts(cases, family, prompts):
    (ours,) = cases.ranks.run(1, answers, cases.overrides(family), prompts)
    expected = expected_answers(cases, family, prompts)
    assert [each.tokens for each in ours] == expected
    assert [each.finished for each in ours] == [each[-1] in STOPS for each in expected]


LAYOUTS = [
    ("llama4", 2, ["parallel.tp=2", "parallel.ep=2"]),
    ("mixtral", 2, ["parallel.ep=2"]),
    ("llama", 3, [SHARDED]),
    ("qwen3_5_text", 2, ["parallel.tp=2"]),
    ("llama", 2, []),
    ("gpt_oss", 2, ["parallel.cp=2", SHARDED]),
    ("gemma4", 4, ["parallel.tp=2", SHARDED]),
    ("llama4", 4, ["parallel.cp=2", "parallel.tp=2", "parallel.ep=4", "model.attention=sdpa"]),
    ("nemotron_h", 2, ["parallel.cpu_offload=true"]),
    ("jamba", 2, [SHARDED]),
]


@pytest.mark.parametrize(("family", "size", "overrides"), everyday(LAYOUTS, 0, 1, 2))
def test_samples_and_their_statistics_are_the_oracles_on_every_layout(cases, family, size, overrides):
    options = SamplingOptions(temperature=0.7, seed=3, step=5, statistics=True)
    everyones = cases.ranks.run(size, answers, cases.overrides(family, *overrides), PROMPTS, 3, options)
    assert all(each == everyones[0] for each in everyones)
    model = oracle.load_adapted(cases.model(family), cases.adapter(family)).eval()
    for row, (prompt, ours) in enumerate(zip(PROMPTS, everyones[0], strict=True)):
        with torch.no_grad():
            ids = torch.tensor([prompt + ours.tokens[:-1]])
            log_probs = (model(input_ids=ids, use_cache=False).logits[0, len(prompt) - 1 :] / 0.7).log_softmax(1)
        seeds = torch.tensor([derive_seed(3, "sampling", 5, row, 0, position) for position in range(len(log_probs))])
        noise = gumbel_noise(torch.stack([seeds % 2**31, seeds >> 32]), VOCABULARY)
        assert ours.tokens == (log_probs + noise).argmax(1).tolist()
        assert ours.log_probs == pytest.approx(log_probs[range(len(log_probs)), ours.tokens].tolist(), abs=1e-3)
        assert ours.entropies == pytest.approx((-log_probs.exp() * log_probs).sum(1).tolist(), abs=1e-3)


def test_a_rank_without_a_request_serves_its_weights(cases):
    ours = cases.ranks.run(2, answers, cases.overrides("llama", SHARDED), PROMPTS[:1])
    assert [each[0].tokens for each in ours] == expected_answers(cases, "llama", PROMPTS[:1]) * 2


def tokens_of_each_pass(overrides, batch_size):
    with engine_for(overrides) as engine:
        fed = []
        embeddings = engine._network.model.get_input_embeddings()
        embeddings.register_forward_pre_hook(lambda _, inputs: fed.append(inputs[0].numel()))
        return fed, engine.generate(requests_for(PROMPTS), None, batch_size)


def test_no_token_is_computed_twice_and_finished_rows_leave_the_batch(cases):
    ((fed, completions),) = cases.ranks.run(1, tokens_of_each_pass, cases.overrides("llama"), 16)
    distinct = {tuple(prompt[:length]) for prompt in PROMPTS for length in range(1, len(prompt) + 1)}
    lengths = [len(each.tokens) for each in completions]
    assert len(set(lengths)) > 1
    assert fed[:2] == [len(HEADER), len(distinct) - len(HEADER)]
    assert fed[2:] == [sum(length > step for length in lengths) for step in range(1, max(lengths))]


def test_a_waiting_prompt_takes_the_slot_of_a_finished_one(cases):
    ((fed, completions),) = cases.ranks.run(1, tokens_of_each_pass, cases.overrides("llama"), 3)
    decoded = sum(len(each.tokens) - 1 for each in completions)
    assert len(fed) <= 1 + len(PROMPTS) + decoded // 3 + LIMIT // 2


@pytest.mark.full
def test_rope_that_changes_with_the_length_is_that_of_each_sequence_alone(cases, tmp_path):
    factors = {"short_factor": [1.0] * 4, "long_factor": [4.0] * 4, "original_max_position_embeddings": 26}
    rope = {"rope_type": "longrope", "rope_theta": 100.0, **factors}
    tiny_model("phi3", rope_parameters=rope, original_max_position_embeddings=26).save_pretrained(tmp_path)
    (ours,) = cases.ranks.run(1, answers, cases.overrides("phi3", f"model.path={tmp_path}"), PROMPTS)
    model = oracle.load_adapted(tmp_path, cases.adapter("phi3"))
    assert [each.tokens for each in ours] == [greedy(model, prompt, LIMIT, STOPS) for prompt in PROMPTS]


class Recording(TorchDispatchMode):
    """Stands in for a CUDA graph: a replay runs the same operators on the same tensors, and no Python of ours."""

    replays = 0

    def __init__(self):
        super().__init__()
        self.calls, self.has_just_run = [], True

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        assert operator is not torch.ops.aten._local_scalar_dense.default, "a capture cannot read a value"
        assert operator is not torch.ops.aten.lift_fresh.default or not args[0].ndim, "nor copy one from the host"
        self.calls.append((operator, args, kwargs or {}, result := operator(*args, **(kwargs or {}))))
        return result

    def replay(self):
        Recording.replays += 1
        for operator, args, kwargs, result in () if self.has_just_run else self.calls:
            if not operator.is_view:
                for old, new in zip(tree_leaves(result), tree_leaves(operator(*args, **kwargs)), strict=True):
                    old.data.copy_(new)
        self.has_just_run = False


def record(step, inputs, _):
    with Recording() as graph:
        return graph, step(inputs)


def answers_with_and_without_graphs(overrides):
    requests, options = requests_for(PROMPTS, 60, range(0, VOCABULARY, 30)), SamplingOptions(1.3, 0.9)
    with engine_for(overrides) as engine, pytest.MonkeyPatch.context() as patch:
        without = engine.generate(requests, options, 6)
        patch.setattr(cuda_graphs, "_capture", record)
        engine._graphs, Recording.replays = cuda_graphs.DecodeGraphs(), 0
        return without, engine.generate(requests, options, 6), Recording.replays


@pytest.mark.parametrize("family", everyday(("gemma2", "qwen3_5_text", "gemma4", "lfm2"), 0, 1))
def test_a_decode_step_can_be_recorded_once_and_replayed(cases, family):
    ((without, replayed, replays),) = cases.ranks.run(1, answers_with_and_without_graphs, cases.overrides(family))
    assert replayed == without and replays > 30
