"""`ftkit prepare`: the slow parts of a run's start that need no accelerator."""

from ftkit.cli.arguments import ConfigParser
from ftkit.runtime import log


def main(argv: list[str]) -> None:
    parser = ConfigParser("ftkit prepare", "Download the model and tokenise the data. Give it the keys of the run.")
    config = parser.parse_config(argv)[1].config
    # torch comes in only now, so that help and mistakes in the config answer at once.
    from ftkit.checkpoint.stored_weights import StoredWeights
    from ftkit.data.cache import cache_folder
    from ftkit.data.prepare import prepare_data, recipe_options
    from ftkit.data.summary import report
    from ftkit.data.tokenizer import load_tokenizer
    from ftkit.models.description import describe_model
    from ftkit.runtime.hub import model_folder
    from ftkit.train.teacher import teacher_config

    model = describe_model(config.model, masked=recipe_options(config)["masked"])
    # A fault in the data shows before the long download.
    report(prepare_data(config, load_tokenizer(config), **recipe_options(config)))
    weights = StoredWeights(model_folder(config.model, weights=True), model)  # it refuses files that do not fit
    log.info(f"The model is in {weights.folder}")
    if config.kd.teacher:
        teacher = teacher_config(config).model
        weights = StoredWeights(model_folder(teacher, weights=True), describe_model(teacher))
        log.info(f"The teacher is in {weights.folder}")
    log.info(f"The tokenised data is in {cache_folder() / 'data'}")
