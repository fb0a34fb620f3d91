"""`ftkit prepare`: the slow parts of a run's start that need no accelerator."""

from ftkit.cli.arguments import ConfigParser
from ftkit.config.recipes import recipe_named
from ftkit.runtime import log


def main(argv: list[str]) -> None:
    """Fetch the model and tokenise the data that the keys name."""
    parser = ConfigParser("ftkit prepare", "Download the model and tokenise the data. Give it the keys of the run.")
    composed = parser.parse_config(argv)[1]
    # torch comes in only now, so that help and mistakes in the config answer at once.
    from ftkit.checkpoint.start_adapter import fitted_to_adapter
    from ftkit.checkpoint.stored_weights import StoredWeights
    from ftkit.data.cache import cache_folder
    from ftkit.runtime.hub import model_folder
    from ftkit.train.assembly import read_inputs
    from ftkit.train.frozen_models import blamed_on, frozen_config

    config = fitted_to_adapter(composed).config
    inputs = read_inputs(recipe_named(config.recipe), config)  # a fault in the data shows before the long download
    # `StoredWeights` refuses files that do not fit the model.
    weights = StoredWeights(model_folder(config.model, weights=True), inputs.setup.description)
    log.info(f"The model is in {weights.folder}")
    for frozen in inputs.frozen:
        with blamed_on(frozen.declared):
            folder = model_folder(frozen_config(config, frozen.declared).model, weights=True)
            log.info(f"The {frozen.declared.name} is in {StoredWeights(folder, frozen.description).folder}")
    log.info(f"The tokenised data is in {cache_folder() / 'data'}")
