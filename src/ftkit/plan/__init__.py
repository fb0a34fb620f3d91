"""Config, model description and world in; a `Plan` out. Every `auto` and every refusal is settled here."""
