"""Where the config file and the data folder are. Most commands need only this, and start sooner without the rest."""

from collections.abc import Mapping
from pathlib import Path

import platformdirs

DATA, CONFIG = "HINDSIGHT_GATE_DATA", "HINDSIGHT_GATE_CONFIG"


def config_path(option: str | None, environ: Mapping[str, str]) -> Path | None:
    chosen = option or environ.get(CONFIG)
    return Path(chosen).expanduser().absolute() if chosen else None


def data_folder(environ: Mapping[str, str]) -> Path:
    return Path(environ.get(DATA) or platformdirs.user_state_dir("hsgate")).expanduser().absolute()
