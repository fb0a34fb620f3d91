"""`ftkit plan --longest`: the most tokens that one sequence may have on the given ranks."""

import bisect
import dataclasses

from ftkit.config.positions import position_limit
from ftkit.dry_run.job import Job
from ftkit.dry_run.lengths import assume
from ftkit.dry_run.predict import FITTING, Prediction, predict
from ftkit.errors import UserError

_STEP = 256  # the answer is a multiple of this many tokens
_MOST_TOKENS = 2**24


def longest_that_fits(job: Job) -> tuple[Job, Prediction]:
    """Return the job with the longest sequences that fit under its keys, and its prediction.

    A bisection on the quick estimate finds the length, and a trace confirms it. Where not even the shortest fits, that
    one is returned.
    """
    text = job.model.config.get_text_config().to_dict()
    limit, is_rotary = position_limit(text), any("rope" in key or "rotary" in key for key in text)
    most = _MOST_TOKENS if is_rotary or limit is None else limit  # a table of positions has no more rows
    lengths = range(min(_STEP, most), most + 1, _STEP)

    def with_length(length: int) -> Job:
        beyond = f", which is more than the {limit:,} that the model was made for" if limit and length > limit else ""
        source = f"{length:,} tokens for every sequence{beyond}"
        assumed = dataclasses.replace(assume(job.recipe, job.config, length, ""), source=source)
        return dataclasses.replace(job.changed({"dataset.max_seq_len": length}), lengths=assumed)

    def estimate(length: int) -> float:
        try:
            plan, _ = with_length(length).plans()
        except UserError:
            if length == lengths[0]:
                raise
            return float("inf")  # such as CP past the length at which the model's RoPE changes
        return plan.memory + plan.routing_margin

    room = FITTING * job.world.memory
    while True:
        count = bisect.bisect_right(lengths, room, key=estimate)
        lengths = lengths[: max(1, count)]
        prediction = predict(longest := with_length(lengths[-1]))
        if prediction.fits or len(lengths) == 1:
            return longest, prediction
        room, lengths = FITTING * job.world.memory - (prediction.peak - prediction.plan.memory), lengths[:-1]
