"""What an objective can read of a forward pass."""

import pytest

from ftkit.errors import UserError
from tests.models.test_layer_state import FIRST, hidden, packed
from tests.support.building import trainer_for


def read_hidden_on_both_paths(overrides):
    with trainer_for(overrides) as (trainer, _):
        network = trainer.network
        batch = packed(network, FIRST)
        assert hidden(network, batch).shape == (len(FIRST), network.model.config.hidden_size)
        with pytest.raises(UserError, match="needs the fast path"), pytest.MonkeyPatch.context() as patch:
            patch.setattr(network, "_plain_logits", lambda *_: batch.input_ids[:, None].float())
            network._plain(batch).hidden  # noqa: B018


def test_hidden_is_the_heads_input_and_never_the_logits(cases):
    cases.ranks.run(1, read_hidden_on_both_paths, cases.overrides("llama"))
