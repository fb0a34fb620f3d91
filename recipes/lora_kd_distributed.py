"""Knowledge distillation with LoRA, from a frozen teacher that is sharded like the student."""

from ftkit.data.prepare import prepare_data, refuse_images
from ftkit.data.summary import report
from ftkit.data.tokenizer import load_tokenizer
from ftkit.models.description import describe_model
from ftkit.objectives.kd import DistillationLoss
from ftkit.plan.workload import measure_workload
from ftkit.train.loading import check_data, load_network
from ftkit.train.loop import train
from ftkit.train.reporting import show_plan
from ftkit.train.run import Run
from ftkit.train.teacher import Teacher


def main(run: Run) -> None:
    config = run.config
    model = describe_model(config.model)
    tokenizer = load_tokenizer(config)
    teacher = Teacher(run, model, tokenizer)
    data = prepare_data(config, tokenizer)
    report(data)
    refuse_images(data, "distillation takes text only")
    check_data(run, data)

    # Every refusal comes here, before a weight is fetched or read.
    plan, teacher_plan = teacher.plans(model, measure_workload(config, data, tokenizer))
    show_plan(plan, run.world)

    network = load_network(run, model, plan)
    objective = DistillationLoss(config.kd, teacher.load(teacher_plan), model.sizes.vocabulary)
    train(run, plan, network, objective, data, tokenizer)
