"""Whether a run can learn from its data: the chat tokens' rows, the longest example, and the warm-up."""

import bisect
import dataclasses

from ftkit.adapters.targets import choose_targets
from ftkit.checkpoint.token_rows import StoredTable
from ftkit.config.schema import Config
from ftkit.errors import UserError
from ftkit.models.description import ModelDescription
from ftkit.plan.planner import make_plan
from ftkit.plan.workload import Workload, stored_token_ids, with_missing_rows
from ftkit.runtime import log
from ftkit.runtime.device import GIB
from ftkit.runtime.world import World
from ftkit.train.run import Run


def checked_workload(run: Run, model: ModelDescription, work: Workload) -> Workload:
    """Return `work` with the chat tokens whose embeddings must be trained, or refuse data that cannot be trained on.

    It reads a few rows of the weights, so it is for real runs and not for `ftkit plan`.
    """
    config = run.config
    if run.checkpoint is not None:  # it trains the rows that it holds
        work = _with_tokens(work, stored_token_ids(str(run.checkpoint.folder)))
        work = dataclasses.replace(work, done=run.checkpoint.manifest.progress)
    else:
        work = _with_tokens(work, set(with_missing_rows(config, work.added_tokens, model.sizes.vocabulary)))
        if untrained := untrained_chat_tokens(config, model, work):
            work = _training_rows_of(untrained, config, model, work)
    plan = make_plan(config, model, work, run.world)
    if plan.memory > run.world.memory:
        _refuse_long_example(config, model, work, run.world)
    if plan.warmup_steps >= plan.steps:
        log.warn(
            f"The warm-up of {plan.warmup_steps:,} steps is as long as the run of {plan.steps:,} or longer, so the "
            "learning rate never reaches optimizer.lr. Set lr_scheduler.warmup_steps=auto, or train for longer."
        )
    return work


def _with_tokens(work: Workload, tokens: set[int]) -> Workload:
    """Return `work` with more tokens whose embeddings are trained."""
    return dataclasses.replace(work, added_tokens=tuple(sorted({*work.added_tokens, *tokens})))


def untrained_chat_tokens(config: Config, model: ModelDescription, work: Workload) -> set[int]:
    """Return the ids of the chat tokens whose embeddings the base model never learned, and the run would not train.

    It is empty unless the model must write one of them. Then it also has those that the model only reads.
    """
    chat, ends = work.chat_tokens, model.candidates.ends
    written = set(chat.written) - set(work.added_tokens)
    if not config.lora.train_chat_tokens or not written or len(ends) < 2:
        return set()
    targets = choose_targets(config.lora, config.model, model.candidates, work.added_tokens)
    if targets.trains_whole(ends[1]) or ends[1] in targets.linears:
        return set()
    embeddings = StoredTable.find(config.model, ends[0])
    head = StoredTable.find(config.model, ends[1]) or embeddings
    if head is None or not (untrained := head.untrained(written, chat.names)):
        return set()
    return untrained | (embeddings.untrained(chat.occurring, chat.names) if embeddings else set())


def _training_rows_of(untrained: set[int], config: Config, model: ModelDescription, work: Workload) -> Workload:
    """Return `work` with these tokens' embeddings trained, or refuse a run in which they cannot be."""
    names = ", ".join(work.chat_tokens.names[token] for token in sorted(untrained))
    extended, obstacle = _with_tokens(work, untrained), None
    if config.lora.init_from:
        obstacle = f"the adapter in {config.lora.init_from} has none for them. Start without lora.init_from"
    elif model.plain_because:
        head = model.candidates.ends[1].rpartition(".")[2]
        obstacle = f"{model.plain_because}. Train the whole head with lora.modules_to_save=[{head}]"
    else:
        try:
            choose_targets(config.lora, config.model, model.candidates, extended.added_tokens)
        except UserError:
            both = ",".join(path.rpartition(".")[2] for path in model.candidates.ends)
            obstacle = f"PEFT could not load them beside trained embeddings. Set lora.modules_to_save=[{both}]"
    if obstacle:
        raise UserError(
            f"The base model never learned the chat tokens {names}, so it could not learn to stop. Their rows cannot "
            f"be trained here: {obstacle}, or choose a template without those tokens, such as "
            "dataset.chat_template=builtin:tools. lora.train_chat_tokens=false would train without them."
        )
    log.info(f"The base model never learned {names}, so the run trains their embeddings too.")
    return extended


def _refuse_long_example(config: Config, model: ModelDescription, work: Workload, world: World) -> None:
    """Refuse the run if its longest example does not fit even alone, and a shorter one would."""
    alone = dataclasses.replace(config, train=dataclasses.replace(config.train, micro_batch_tokens=1))

    def memory(length: int) -> int:
        longest = min(work.longest, length * work.sides)
        shorter = dataclasses.replace(
            work, longest=longest, longest_side=length, mean_length=min(work.mean_length, longest)
        )
        return make_plan(alone, model, shorter, world).memory

    needed = memory(work.longest_sequence)
    if needed <= world.memory or memory(2) > world.memory:
        return
    fitting = 1 + bisect.bisect_right(range(2, work.longest_sequence), world.memory, key=memory)
    recompute = "train.activation_checkpointing=true, " if config.train.activation_checkpointing is False else ""
    raise UserError(
        f"Out of memory: {work.longest_origin} has {work.longest:,} tokens, which need about {needed / GIB:.1f} GiB on "
        f"a rank that has {world.memory / GIB:.1f} GiB. Set dataset.max_seq_len={fitting} or less, or make room with "
        f"{recompute}more ranks and parallel.cp, or model.quantization=nf4."
    )
