"""Fetching a run's weights and building its model."""

from ftkit.build import build
from ftkit.checkpoint.adapter_files import read_adapter
from ftkit.checkpoint.stored_weights import StoredWeights
from ftkit.models.description import ModelDescription
from ftkit.models.network import Network
from ftkit.plan.plan import Plan
from ftkit.runtime.hub import model_folder
from ftkit.train.run import Run


def load_network(run: Run, model: ModelDescription, plan: Plan) -> Network:
    config, world = run.config, run.world
    start = read_adapter(config.lora.init_from, config.lora) if config.lora.init_from else config.seed
    if world.local_rank == 0:
        model_folder(config.model, weights=True)  # one download for each node
    world.wait_for_all()
    weights = StoredWeights(model_folder(config.model, weights=True), model)
    network = build(model, weights, config.lora, plan, run.meshes(plan.layout), world.device, start)
    world.wait_for_all()  # a slow disk must not run into the timeout of the first step's collectives
    return network
