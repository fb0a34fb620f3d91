"""What is checked, part by part. A new recipe is one more line in `_RECIPES`, and a new GPU test needs none."""

import re
import sys
from collections.abc import Sequence

from qualify.runner import Check

# The light ones come first, so that a skip is quick.
_FTKIT_NEEDS = ("hydra", "omegaconf", "rich", "psutil", "xxhash", "pyarrow", "PIL", "torch", "transformers", "peft")
_PYTEST_NEEDS = ("pytest", "pytest_timeout", "hypothesis", "trl")
_TESTS_IN_A_PART = 32
# The GPU tests that docs/gpu.md lists as passed.
_PASSED_ON_A_GPU = re.compile(r"test_each_backend|test_experts.*bfloat16|test_cpu_offload\[1|test_fused_adamw")


def call(function: str, *arguments: str, needs: Sequence[str] = ()) -> list[str]:
    """The command that calls `qualify.<function>(context, *arguments)`, or skips if it cannot import `needs`."""
    return [sys.executable, "-m", "qualify.worker", function, ",".join([*needs, *_FTKIT_NEEDS]), *arguments]


ENVIRONMENT = Check("environment", [sys.executable, "-m", "qualify.worker", "environment.describe", "packaging,torch"])
COLLECT_TESTS = Check("collect-tests", call("gpu_tests.collect", needs=_PYTEST_NEEDS))

# The arguments are a shape from models.py, a kind of rows from rows.py, and keys of the run.
_RECIPES = {
    "lora": call("training.supervised", "smollm2_135m", "chats", "recipe=lora_distributed"),
    "dora": call("training.supervised", "smollm2_135m", "chats", "lora.use_dora=true"),
    "experts": call("training.supervised", "granite_1b_a400m", "chats"),
    "qlora": call("training.learns", "smollm2_135m", "chats", "recipe=qlora_distributed", needs=["bitsandbytes"]),
    "dpo": call("training.learns", "smollm2_135m", "pairs", "recipe=lora_dpo_distributed", "optimizer.lr=1e-4"),
    "mlm": call("training.learns", "modernbert_base", "texts", "recipe=lora_mlm_distributed", "optimizer.lr=5e-3"),
    "kd": call("training.distils", "smollm2_135m", "chats", "recipe=lora_kd_distributed"),
    "kd-on-policy": call(
        "training.distils",
        "smollm2_135m",
        "chats",
        "recipe=lora_kd_distributed",
        "kd.on_policy=0.5",
        "kd.max_new_tokens=16",
    ),
    "grpo": call("training.reinforces", "smollm2_135m", "chats", "recipe=lora_grpo_distributed"),
    "orpo": call("training.learns", "smollm2_135m", "pairs", "recipe=lora_dpo_distributed", "dpo.loss=orpo"),
    "simpo": call("training.learns", "smollm2_135m", "pairs", "recipe=lora_dpo_distributed", "dpo.loss=simpo"),
    "classifier": call("training.learns", "modernbert_base", "labelled", "recipe=lora_classifier_distributed"),
    "classifier-decoder": call("training.learns", "smollm2_135m", "labelled", "recipe=lora_classifier_distributed"),
    "reward": call("training.learns", "smollm2_135m", "pairs", "recipe=lora_reward_distributed"),
}
_PADDED_EXPERTS = call("training.supervised", "padded_experts", "chats")
_COMMANDS = [
    Check("doctor", call("commands.doctor")),
    *(Check(f"recipe-{name}", command) for name, command in _RECIPES.items()),
    Check("resume", call("training.resumes", "smollm2_135m", "chats")),
    Check("eval", call("commands.evaluate", "smollm2_135m")),
    Check("generate", call("commands.generate", "smollm2_135m")),
    Check("merge", call("commands.merge", "smollm2_135m")),
    Check("padded-experts", _PADDED_EXPERTS, on_cpu=False),
    Check("padded-experts-compiled", [*_PADDED_EXPERTS, "train.compile=true"], on_cpu=False),
    *(Check(f"recipe-{name}-compiled", [*each, "train.compile=true"], on_cpu=False) for name, each in _RECIPES.items()),
]
_FAMILIES = [
    Check(f"family-{name}{suffix}", call("training.supervised", name, "chats", *keys), on_cpu=not keys)
    for suffix, keys in (("", []), ("-compiled", ["train.compile=true"]))
    for name in ("qwen3_5", "gemma4", "lfm2", "nemotron_h", "deepseek_v3", "glm4_moe")
]
_IMAGES = [
    Check(f"images-{name}{suffix}", call("images.trains", name, *keys), on_cpu=not keys)
    for suffix, keys in (("", []), ("-compiled", ["train.compile=true"]))
    for name in ("qwen3_vl", "gemma3")
]
_QUANTISED = [
    Check(f"quantised-{name}{suffix}", call("quantised.trains", name, *keys, needs=needs), on_cpu=not keys)
    for suffix, keys in (("", []), ("-compiled", ["train.compile=true"]))
    for name, needs in (("fp8", []), ("mxfp4", []), ("nf4", ["bitsandbytes"]), ("fp4", ["bitsandbytes"]))
]
_LAYOUTS = {
    "sharded": ("smollm2_135m", "chats", "parallel.keep_gathered=false"),
    "resident": ("smollm2_135m", "chats", "parallel.keep_gathered=true", "train.compile=true"),
    "tp": ("granite_1b_a400m", "chats", "parallel.tp=2"),
    "ep": ("granite_1b_a400m", "chats", "parallel.ep=2"),
}
_RANKS = [
    Check(f"two-ranks-{name}", call("training.on_two_ranks", *arguments), gpus=2, on_cpu=name == "sharded")
    for name, arguments in _LAYOUTS.items()
]


def _speed(name: str, on_cpu: bool) -> list[Check]:
    """The profile comes first. It gives ftkit's figure even without a peer, and fills the compiler's cache."""
    return [
        Check(f"profile-{name}", call("speed.profile", name), timed=True, on_cpu=on_cpu),
        Check(f"speed-{name}", call("speed.compare", name, needs=["trl", "datasets"]), timed=True, on_cpu=on_cpu),
    ]


def parts(gpu_tests: Sequence[str]) -> dict[str, list[Check]]:
    """Every check, by the name of its part. `gpu_tests` are pytest's ids."""
    tests = [
        Check(
            test,
            call("gpu_tests.run", test, needs=_PYTEST_NEEDS),
            on_cpu=False,
            passed_on_a_gpu=bool(_PASSED_ON_A_GPU.search(test)),
        )
        for test in gpu_tests
    ]
    tests.sort(key=lambda check: check.passed_on_a_gpu)
    starts = range(0, len(tests), _TESTS_IN_A_PART)
    return {
        "commands": _COMMANDS,
        "families": _FAMILIES,
        "images": _IMAGES,
        "quantised": _QUANTISED,
        "ranks": _RANKS,
        "speed-135m": _speed("smollm2_135m", on_cpu=True),
        "speed-8b": _speed("llama3_8b", on_cpu=False),
        **{f"tests-{number}": tests[start : start + _TESTS_IN_A_PART] for number, start in enumerate(starts, 1)},
    }
