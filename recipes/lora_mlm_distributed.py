"""Masked language modelling with LoRA, for encoders such as ModernBERT, BERT and RoBERTa."""

from ftkit.data.prepare import prepare_data
from ftkit.data.summary import report
from ftkit.data.tokenizer import load_tokenizer
from ftkit.models.description import describe_model
from ftkit.objectives.mlm import MaskedTokenLoss
from ftkit.plan.workload import measure_workload
from ftkit.train.loading import check_data, load_network
from ftkit.train.loop import train
from ftkit.train.planning import checked_plan
from ftkit.train.reporting import show_plan
from ftkit.train.run import Run


def main(run: Run) -> None:
    config = run.config
    model = describe_model(config.model, masked=True)
    tokenizer = load_tokenizer(config)
    data = prepare_data(config, tokenizer, masked=True)
    report(data)
    check_data(run, data)
    objective = MaskedTokenLoss(config.mlm, tokenizer, config.seed)
    objective.masked(data.train[0], epoch=0, row=0)  # it refuses a tokenizer that cannot mask

    # Every refusal comes here, before a weight is fetched or read.
    plan = checked_plan(run, model, measure_workload(config, data, tokenizer))
    show_plan(plan, run.world)

    network = load_network(run, model, plan)
    train(run, plan, network, objective, data, tokenizer)
