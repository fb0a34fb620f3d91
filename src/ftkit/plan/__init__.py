"""Planning: from the config, the model, the data's lengths and the ranks to a `Plan`, with every `auto` resolved."""
