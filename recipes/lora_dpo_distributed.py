"""Direct preference optimisation with LoRA. The reference is the model as it is at step 0."""

from ftkit.data.pairs import paired, refuse_equal_answers
from ftkit.data.prepare import prepare_data
from ftkit.data.summary import report
from ftkit.data.tokenizer import load_tokenizer
from ftkit.models.description import describe_model
from ftkit.objectives.dpo import PreferenceLoss, check_dpo
from ftkit.objectives.reference import Reference
from ftkit.plan.workload import measure_workload
from ftkit.train.loading import check_data, load_network
from ftkit.train.loop import train
from ftkit.train.planning import checked_plan
from ftkit.train.reporting import show_plan
from ftkit.train.run import Run


def main(run: Run) -> None:
    config = run.config
    check_dpo(config.dpo)
    model = describe_model(config.model, dropout=False)  # it would part the policy from its reference at step 0
    tokenizer = load_tokenizer(config)
    data = prepare_data(config, tokenizer, pairs=True)
    report(data)
    if not config.dpo.sft_weight:
        refuse_equal_answers(data)
    data = paired(data)
    check_data(run, data)

    # Every refusal comes here, before a weight is fetched or read.
    plan = checked_plan(run, model, measure_workload(config, data, tokenizer))
    show_plan(plan, run.world)

    network = load_network(run, model, plan)
    reference = Reference(network, plan, run.meshes(plan.layout), run.world)  # a checkpoint brings its own
    train(run, plan, network, PreferenceLoss(config.dpo, reference), data, tokenizer)
