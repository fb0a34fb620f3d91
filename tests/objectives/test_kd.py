"""Distillation against transformers and PEFT, with whole logits."""

import functools
import json

import pytest

from ftkit.errors import UserError
from ftkit.objectives import kd
from ftkit.objectives.rollouts import AnswerSampler
from tests.data.tiny import byte_tokenizer
from tests.support import oracle
from tests.support.cases import BATCH_SIZE, STEPS, Result, assert_same, make_row, run_ftkit
from tests.support.compiled import train_compiled
from tests.support.losses import distillation_loss
from tests.support.resuming import SCHEDULE, assert_identical, auto, died_after
from tests.support.zoo import tiny_model

full = pytest.mark.full
RATIO, TEMPERATURE = 0.7, 2.0


def keys(cases, teacher):
    settings = (f"kd.teacher={cases.model(teacher)}", f"kd.ratio={RATIO}", f"kd.temperature={TEMPERATURE}")
    return "recipe=lora_kd_distributed", *settings


@functools.cache
def expected(cases, student, teacher):
    step_loss = distillation_loss(cases.model(teacher), RATIO, TEMPERATURE)
    start = (cases.model(student), cases.adapter(student))
    return oracle.train(*start, cases.rows, STEPS, BATCH_SIZE, step_loss=step_loss)


def run_in_small_chunks(overrides):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(kd, "_CPU_LOGITS", 500)
        run_ftkit(overrides)


@pytest.mark.parametrize(
    ("student", "teacher", "size", "overrides"),
    [
        pytest.param("llama", "gemma2", 1, ["train.self_check=error"], marks=full),
        ("llama", "gemma2", 2, ["train.micro_batch_tokens=40"]),
        ("llama", "gemma2", 2, ["parallel.tp=2"]),
        pytest.param("llama", "gemma2", 2, ["parallel.cp=2", "train.activation_checkpointing=true"], marks=full),
        pytest.param("llama_tied", "mixtral", 4, ["parallel.tp=2"], marks=full),
        pytest.param("mixtral", "llama", 2, ["parallel.ep=2", "parallel.cpu_offload=true"], marks=full),
        pytest.param("llama", "bloom", 2, [], marks=full),  # either may take the plain path
        pytest.param("bloom", "llama", 2, [], marks=full),
    ],
)
def test_it_follows_the_oracle_on_every_layout(cases, student, teacher, size, overrides):
    folder = cases.fresh_path()
    words = cases.overrides(student, *keys(cases, teacher), f"output_dir={folder}", *overrides)
    cases.ranks.run(size, run_in_small_chunks, words)
    assert_same(Result(folder).outcome, expected(cases, student, teacher))


@full
@pytest.mark.parametrize(("size", "mode"), [(2, "true"), (1, "reduce-overhead")])
def test_it_compiles_nothing_after_the_warm_up(cases, size, mode):
    options = (*keys(cases, "gemma2"), "train.micro_batch_tokens=40", f"dataset.val_path={cases.data}")
    result, _ = train_compiled(cases, "llama", size, *options, f"train.compile={mode}")
    assert_same(result.outcome, expected(cases, "llama", "gemma2"))


@full
def test_it_resumes_exactly_and_with_the_same_teacher_only(cases):
    options = (*keys(cases, "gemma2"), *SCHEDULE, "checkpoint.every_steps=2")
    whole = cases.train("llama", 2, *options)
    assert_identical(cases.train("llama", 2, *options, *auto(died_after(cases, whole, 2))), whole)
    with pytest.raises(UserError, match=r"the teacher has changed \(kd\.teacher="):
        cases.train("llama", 2, *options, f"kd.teacher={cases.model('qwen3')}", *auto(died_after(cases, whole, 2)))
    with pytest.raises(UserError, match="this run has no teacher"):
        cases.train("llama", 2, *SCHEDULE, *auto(died_after(cases, whole, 2)))


def test_vocabularies_that_differ_are_refused(cases, tmp_path):
    for name, token in (("student", "<a>"), ("teacher", "<b>")):
        tiny_model("llama", vocab_size=300).save_pretrained(tmp_path / name)
        byte_tokenizer(pad_token=token).save_pretrained(tmp_path / name)
    words = ("recipe=lora_kd_distributed", f"kd.teacher={tmp_path / 'teacher'}")
    with pytest.raises(UserError, match="it has 300 tokens, and the student 97"):
        cases.train("llama", 1, *words)
    with pytest.raises(UserError, match="its token 260 is '<b>', and the student's is '<a>'"):
        cases.train("llama", 1, *words, f"model.path={tmp_path / 'student'}")


def test_an_example_past_the_teachers_positions_is_refused(cases, tmp_path):
    tiny_model("gpt2", n_positions=24).save_pretrained(tmp_path)
    with pytest.raises(UserError, match=r"31 tokens, and kd\.teacher was made for 24"):
        cases.train("llama", 1, "recipe=lora_kd_distributed", f"kd.teacher={tmp_path}")


@pytest.mark.parametrize(("sizes", "tp"), [((264, 320), 1), ((640, 264), 2)], ids=["larger", "smaller"])
def test_a_teacher_with_another_padding_is_compared_on_the_rows_that_both_have(cases, tmp_path, sizes, tp):
    for name, size in zip(("student", "teacher"), sizes, strict=True):
        (model := tiny_model("llama", vocab_size=264)).resize_token_embeddings(size, mean_resizing=False)
        model.save_pretrained(tmp_path / name)
        byte_tokenizer().save_pretrained(tmp_path / name)
    paths = (f"model.path={tmp_path / 'student'}", f"kd.teacher={tmp_path / 'teacher'}", "lora.init_from=null")
    run = cases.train("llama", tp, "recipe=lora_kd_distributed", *paths, f"parallel.tp={tp}")
    expected = oracle.mean_loss(oracle.load_base(tmp_path / "student"), cases.rows[:5])
    assert run.column("sft_loss")[0] == pytest.approx(expected, rel=1e-5)
    assert run.column("kd_loss")[0] == pytest.approx(0, abs=1e-6) and run.column("kd_loss")[1] > 1e-4


def run_and_record_samples(overrides, file):
    """Run, and have rank 0 write down each step's prompts and the student's answers to them."""
    sample = AnswerSampler.sample

    def recording(self, prompts, *options):
        found = sample(self, prompts, *options)
        if self._context.world.rank == 0:
            with open(file, "a") as lines:
                lines.write(
                    json.dumps([[index, each.tokens] for index, each in zip(prompts, found, strict=True)]) + "\n"
                )
        return found

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(AnswerSampler, "sample", recording)
        run_ftkit(overrides)


@pytest.mark.parametrize(("size", "layout"), [(2, "parallel.tp=2"), pytest.param(2, "parallel.cp=2", marks=full)])
def test_on_its_own_answers_the_student_learns_from_the_teacher_alone(cases, tmp_path, size, layout):
    folder, file = cases.fresh_path(), tmp_path / "samples.jsonl"
    rows = [make_row(6 + row, 3, row) for row in range(STEPS * BATCH_SIZE)]
    options = (*keys(cases, "gemma2"), "kd.on_policy=0.5", "kd.max_new_tokens=5", f"output_dir={folder}", layout)
    cases.ranks.run(size, run_and_record_samples, cases.overrides("llama", *options, rows=rows), str(file))
    sampled = dict(pair for line in file.read_text().splitlines() for pair in json.loads(line))
    assert 3 < len(sampled) < 12
    for index, tokens in sampled.items():
        prompt = rows[index]["input_ids"][:-3]
        rows[index] = {"input_ids": prompt + tokens, "labels": [-100] * len(prompt) + tokens, "own": True}
    mixed, pure = (distillation_loss(cases.model("gemma2"), ratio, TEMPERATURE) for ratio in (RATIO, 1.0))

    def step_loss(model, step):
        sums = ((pure if "own" in row else mixed)(model, [row]) * oracle.label_count([row]) for row in step)
        return sum(sums) / oracle.label_count(step)

    theirs = oracle.train(cases.model("llama"), cases.adapter("llama"), rows, STEPS, BATCH_SIZE, step_loss=step_loss)
    assert_same(Result(folder).outcome, theirs)
