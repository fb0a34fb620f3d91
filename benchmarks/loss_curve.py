"""Whether ftkit learns what TRL learns: bfloat16 steps from one adapter, on the same examples in the same order.

    python benchmarks/loss_curve.py CHATS.jsonl curve.svg [--steps 100] [--batch-size 16]

The file's last rows are held out, and plain transformers + PEFT score each final adapter on them in float32.
The plot needs matplotlib.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import peft
import torch
import transformers
from matplotlib import pyplot
from runs import Contender, Work, write_tokenised

from ftkit.runtime.device import has_fast_bfloat16

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def base_model(path: str) -> transformers.PreTrainedModel:
    return transformers.AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32)


def write_first_adapter(work: Work, folder: Path) -> None:
    torch.manual_seed(0)
    lora = peft.LoraConfig(r=work.rank, lora_alpha=2 * work.rank, target_modules="all-linear", task_type="CAUSAL_LM")
    peft.get_peft_model(base_model(work.model), lora).save_pretrained(folder)


@torch.no_grad()
def validation_loss(work: Work, adapter: Path, rows: list[dict]) -> float:
    model = peft.PeftModel.from_pretrained(base_model(work.model), adapter).merge_and_unload().to(DEVICE).eval()
    total = count = 0
    for row in rows:
        ids, labels = (torch.tensor([row[name]], device=DEVICE) for name in ("input_ids", "labels"))
        supervised = int((labels[:, 1:] != -100).sum())
        total, count = total + supervised * float(model(ids, labels=labels).loss), count + supervised
    return total / count


def losses_of(contender: Contender, work: Work, folder: Path) -> list[float]:
    folder.mkdir()
    subprocess.run(contender.command(work, folder), stdout=sys.stderr, check=True)
    return [json.loads(line)["loss"] for line in (folder / "metrics.jsonl").read_text().splitlines()]


def plot(curves: dict[str, list[float]], file: Path) -> None:
    """The first curve is the one that the others are compared with."""
    pyplot.rcParams["svg.fonttype"] = "none"
    figure, (upper, lower) = pyplot.subplots(2, sharex=True, figsize=(8, 5), height_ratios=(2, 1), layout="tight")
    peer, *ours = curves
    steps = range(1, len(curves[peer]) + 1)
    upper.plot(steps, curves[peer], color="0.75", linewidth=4, label=peer)
    for name, style in zip(ours, ("-", "--"), strict=True):
        upper.plot(steps, curves[name], style, linewidth=1, label=name)
        lower.plot(steps, [100 * each for each in differences(curves[name], curves[peer])], style, linewidth=1)
    upper.set(ylabel="loss")
    upper.legend()
    lower.set(xlabel="step", ylabel=f"% from {peer}")
    figure.savefig(file, metadata={"Date": None})


def differences(ours: list[float], theirs: list[float]) -> list[float]:
    return [one / other - 1 for one, other in zip(ours, theirs, strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", help="any file that ftkit reads")
    parser.add_argument("plot", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--batch-size", type=int, default=16)
    parser.add_argument("--held-out", type=int, default=64)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        rows, first = scratch / "rows.jsonl", scratch / "first"
        write_tokenised(arguments.model, arguments.data, rows)
        lines = rows.read_text().splitlines(keepends=True)
        training, held_out = lines[: -arguments.held_out], list(map(json.loads, lines[-arguments.held_out :]))
        rows.write_text("".join((training * arguments.steps)[: arguments.steps * arguments.batch_size]))
        work = Work(arguments.model, rows, "bfloat16", arguments.batch_size, arguments.steps)
        write_first_adapter(work, first)
        widen = "" if has_fast_bfloat16(DEVICE) else "widen=1 attention=eager"
        contenders = {
            "TRL": Contender("trl", f"adapter={first} {widen}"),
            "ftkit, one rank": Contender("ftkit", f"lora.init_from={first}"),
            "ftkit, FSDP 2": Contender("ftkit", f"lora.init_from={first}", ranks=2),
        }
        curves, table = {}, [f"| The first adapter | {validation_loss(work, first, held_out):.4f} | | |"]
        for number, (name, contender) in enumerate(contenders.items()):
            curves[name] = losses_of(contender, work, run := scratch / str(number))
            gaps = list(map(abs, differences(curves[name], curves["TRL"])))
            loss = validation_loss(work, run / "adapter", held_out)
            table.append(f"| {name} | {loss:.4f} | {statistics.mean(gaps):.2%} | {max(gaps):.2%} |")
    print("| | Validation loss | Mean gap from TRL's step loss | Largest gap |", "|---|---|---|---|", *table, sep="\n")
    plot(curves, arguments.plot)


if __name__ == "__main__":
    main()
