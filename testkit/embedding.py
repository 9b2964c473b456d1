"""The default embedding model, fetched once for all tests and benchmarks."""

import subprocess
import sys
from functools import cache

import platformdirs
from filelock import FileLock

from hsgate.config.settings import Settings
from hsgate.recall import model_files
from hsgate.recall.model_loader import open_model

NAME = Settings.model_fields["embedding_model"].default


def model_folder():
    downloads = platformdirs.user_cache_path("hsgate-tests", ensure_exists=True) / "models"
    with FileLock(f"{downloads}.lock"):
        if not model_files.find(NAME, downloads):
            subprocess.run([sys.executable, "-m", model_files.__name__, NAME, downloads], check=True)
    return model_files.find(NAME, downloads)


@cache
def embedder():
    return open_model(model_folder())
