"""Checks of a data set once it is tokenised: that enough of it is left, and that the model can take it."""

from ftkit.data import remarks
from ftkit.data.model_limits import ModelLimits
from ftkit.data.sources.source import Source
from ftkit.data.store import Store
from ftkit.errors import UserError


class NothingToTrain(UserError):
    """A data set has no supervised token. `detail` names it and the cause, for a command that does not train."""

    def __init__(self, detail: str) -> None:
        super().__init__(detail)
        self.detail = detail

    def __str__(self) -> str:
        return f"There is nothing to train on in {self.detail}."


def check_left_out(source: Source, store: Store, most: float) -> None:
    """Refuse a data set that loses more than the share `most` of its rows as too long or empty."""
    tally = store.manifest.tally
    causes = {
        remarks.TOO_LONG: (
            f"with no whole answer within dataset.max_seq_len={source.max_seq_len}",
            "Raise dataset.max_seq_len if the model takes more, or shorten the rows",
        ),
        remarks.EMPTY_ANSWER: ("with an empty answer", "Fill the answers in, or check dataset.columns"),
    }
    if source.on_error == "skip":
        del causes[remarks.EMPTY_ANSWER]
    found = {remark: tally.entries[remark] for remark in causes if remark in tally.entries}
    lost = sum(count for count, _ in found.values())
    rows = store.manifest.rows - tally.count(remarks.FILTERED) - tally.count(remarks.MARKED_UNTRAINED)
    if lost > most * rows and len(store.records):
        listed = " and ".join(
            f"{count:,} {causes[remark][0]} (first: {first})" for remark, (count, first) in found.items()
        )
        raise UserError(
            f"{lost:,} of the {rows:,} rows in {source.path_key}={source.path} would be left out, which is over "
            f"{100 * most:g}%: {listed}. {'. '.join(causes[remark][1] for remark in found)}. To train on the other "
            f"rows, set dataset.max_left_out=1."
        )


def check_trainable(source: Source, store: Store) -> None:
    """Raise `NothingToTrain`, with the likeliest cause, for a data set without a supervised token."""
    if len(store.records) if source.prompts else store.records["supervised"].any():
        return
    tally, limit = store.manifest.tally, f"dataset.max_seq_len={source.max_seq_len}"
    if not store.manifest.rows:
        cause = f"{source.split_key}={source.split} selects no rows" if source.split else "it is empty: it has no rows"
    elif tally.count(remarks.FILTERED) == store.manifest.rows:
        cause = f"{source.key('transform')}={source.transform} returned None for every row. It must return the row"
    elif tally.count(remarks.IMAGE_CUT_OFF):
        cause = f"the images do not fit in {limit}. Raise it, or take fewer tiles with dataset.processor_kwargs"
    elif tally.count(remarks.ANSWER_CUT_OFF):
        cause = f"every answer is cut off by {limit}. Raise it, or shorten the prompts"
    elif tally.count(remarks.TOO_LONG) and source.prompts:
        cause = f"every prompt fills {limit}, and leaves no room for an answer. Raise it, or shorten the rows"
    elif tally.count(remarks.TOO_LONG):
        fewer = ", or take fewer tiles with dataset.processor_kwargs" if source.model_sees else ""
        first = tally.entries[remarks.TOO_LONG][1]
        cause = f"every answer would be cut off by {limit} (first: {first}). Raise it, or shorten the rows{fewer}"
    elif tally.count(remarks.EMPTY_ANSWER):
        cause = f"every answer is empty (first: {tally.entries[remarks.EMPTY_ANSWER][1]}). Check dataset.columns"
    elif tally.count(remarks.MARKED_UNTRAINED):
        cause = "every row is marked not to be trained, by a label of false or a weight of 0"
    elif tally.count(remarks.DROPPED):
        cause = f"every example with an answer is longer than {limit}, and was dropped. Raise it"
    elif tally.count(remarks.SKIPPED) and not len(store.records):
        cause = f"every row is bad. The first is {tally.entries[remarks.SKIPPED][1]}"
    elif tally.count(remarks.BLANK):
        cause = "every text is blank"
    elif store.manifest.has_chats:
        cause = "no chat has an assistant message with a weight above 0. Check the roles, or set dataset.train_on=all"
    elif source.masked:
        cause = "every label is -100, or every token is a special one"
    else:
        cause = "no token is supervised: after each row's first token, every label is -100"
    raise NothingToTrain(f"{source.path_key}={source.path}: {cause}")


def check_positions(stores: list[Store], limits: ModelLimits) -> list[str]:
    """Return a warning for an example that is longer than the model was made for, or refuse it if it cannot run."""
    store = max(stores, key=lambda store: store.records["length"].max())
    index = int(store.records["length"].argmax())
    if limits.positions is None or (length := int(store.records["length"][index])) <= limits.positions:
        return []
    fault = f"{store.origin(index)} has {length:,} tokens, and the model was made for {limits.positions:,}"
    if limits.learned_positions:
        raise UserError(f"{fault}. Set dataset.max_seq_len to that or less.")
    return [f"{fault}. Consider a lower dataset.max_seq_len"]
