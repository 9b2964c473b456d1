"""Where an embedding model's files are, and fetching them from Hugging Face.

    python -m hsgate.recall.model_files NAME [FOLDER]

The gate runs that as a child, so that it neither holds the hub's client in memory nor waits for it at a stop.
With no folder, the model goes where every gate of this installation finds it, as in the image.
"""

import os
import sys
from contextlib import suppress
from functools import partial
from pathlib import Path

TOKENIZER = "tokenizer.json"
MULTILINGUAL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
_REVISIONS = {
    "Xenova/all-MiniLM-L6-v2": "751bff37182d3f1213fa05d7196b954e230abad9",
    MULTILINGUAL: "e8f8c211226b894fcb81acc59f3b34ba3efd5f42",
}
"""The models that the gate names. Any other is fetched as its newest revision."""
_WEIGHTS = (
    *("onnx/model_quantized.onnx", "onnx/model_quint8_avx2.onnx", "onnx/model.onnx"),
    *("model_quantized.onnx", "model.onnx"),
)
_INSTALLED = Path(sys.prefix, "share", "hsgate", "models")


def is_folder(name: str) -> bool:
    return name.startswith(("/", ".", "~"))


def weights_in(folder: Path) -> Path | None:
    return next((folder / name for name in _WEIGHTS if (folder / name).is_file()), None)


def find(name: str, downloads: Path) -> Path | None:
    places = [Path(name).expanduser()] if is_folder(name) else [_INSTALLED / name, downloads / name]
    return next((place for place in places if weights_in(place) and (place / TOKENIZER).is_file()), None)


def fetch_command(name: str, downloads: Path) -> list[str]:
    return [sys.executable, "-m", __name__, name, str(downloads)]


def fetch(name: str, downloads: Path) -> None:
    os.environ.setdefault("HF_HOME", str(downloads / ".hub"))  # A service may have no home of its own.
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import LocalEntryNotFoundError, RemoteEntryNotFoundError, RepositoryNotFoundError

    download = partial(hf_hub_download, name, revision=_REVISIONS.get(name), local_dir=downloads / name)
    try:
        download(TOKENIZER)
        for weights in _WEIGHTS:
            with suppress(RemoteEntryNotFoundError):
                download(weights)
                return
    except LocalEntryNotFoundError:
        sys.exit("Hugging Face cannot be reached")
    except RepositoryNotFoundError:
        sys.exit("Hugging Face has no public model of that name")
    except RemoteEntryNotFoundError:
        sys.exit(f"it has no {TOKENIZER}")
    except Exception as error:  # Its message may hold an address with a token.
        sys.exit(getattr(error, "strerror", None) or f"the download has failed ({type(error).__name__})")
    sys.exit("it has no ONNX weights")


if __name__ == "__main__":
    fetch(sys.argv[1], Path(sys.argv[2]) if sys.argv[2:] else _INSTALLED)
