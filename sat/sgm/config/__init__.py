"""YAML configs: reading, merging, typed sections and `target`/`params` blocks."""

from sgm.config.merging import Config, load_config
from sgm.config.schema import ConfigError
from sgm.config.targets import get_obj_from_str, instantiate_from_config, load_partial_from_config

__all__ = [
    "Config",
    "ConfigError",
    "get_obj_from_str",
    "instantiate_from_config",
    "load_config",
    "load_partial_from_config",
]
