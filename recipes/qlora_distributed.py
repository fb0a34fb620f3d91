"""Supervised fine-tuning with LoRA on a base held in four bits.

The preset sets `model.quantization=nf4`, which works in any other recipe too.
"""

from ftkit.data.prepare import prepare_data
from ftkit.data.summary import report
from ftkit.data.tokenizer import load_tokenizer
from ftkit.models.description import describe_model
from ftkit.objectives.sft import NextTokenLoss
from ftkit.plan.workload import measure_workload
from ftkit.train.loading import check_data, load_network
from ftkit.train.loop import train
from ftkit.train.planning import checked_plan
from ftkit.train.reporting import show_plan
from ftkit.train.run import Run


def main(run: Run) -> None:
    config = run.config
    model = describe_model(config.model)
    tokenizer = load_tokenizer(config)
    data = prepare_data(config, tokenizer)
    report(data)
    check_data(run, data)

    # Every refusal comes here, before a weight is fetched or read.
    plan = checked_plan(run, model, measure_workload(config, data, tokenizer))
    show_plan(plan, run.world)

    network = load_network(run, model, plan)
    train(run, plan, network, NextTokenLoss(), data, tokenizer)
