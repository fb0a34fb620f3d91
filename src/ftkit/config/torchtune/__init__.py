"""torchtune's YAML files as ftkit's keys. A `_component_` is only ever compared with tables, never imported."""
