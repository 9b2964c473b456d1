"""Getting the embedding model ready, away from the reactor."""

import os
import subprocess
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from twisted.internet.defer import CancelledError
from twisted.internet.task import deferLater
from twisted.internet.threads import deferToThread

from hsgate.recall import model_files
from hsgate.recall.meaning import Embedder, NoModel

_POLL_SECONDS = 0.2


@dataclass(frozen=True)
class ModelLoader:
    """The real `ModelSource`. It fetches a model in a child process, and loads it in a thread."""

    downloads: Path
    reactor: Any

    async def fetch(self, name: str) -> None:
        if find_spec("onnxruntime") is None:
            raise NoModel("it needs onnxruntime, which is not installed")
        if not (model_files.find(name, self.downloads) or model_files.is_folder(name)):
            await _download(name, self.downloads, self.reactor)
        self._folder_of(name)

    async def load(self, name: str) -> Embedder:
        folder = self._folder_of(name)
        try:
            embedder: Embedder = await deferToThread(open_model, folder)
        except CancelledError:
            raise
        except Exception as error:  # The runtime's own errors share no base class.
            raise NoModel(f"onnxruntime or the tokenizer refuses its files ({type(error).__name__})") from None
        return embedder

    def _folder_of(self, name: str) -> Path:
        if (folder := model_files.find(name, self.downloads)) is None:
            raise NoModel("its folder has no tokenizer.json and model.onnx")
        return folder


def open_model(folder: Path) -> Embedder:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # Or the runtime reports its use to its maker.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # Or numpy starts a spinning thread for each core.
    from hsgate.recall.embedding import OnnxEmbedder

    return OnnxEmbedder(folder)


async def _download(name: str, downloads: Path, reactor: Any) -> None:
    command = model_files.fetch_command(name, downloads)
    quiet = os.environ | {"HF_HUB_DISABLE_PROGRESS_BARS": "1", "HF_HUB_VERBOSITY": "critical"}
    with subprocess.Popen(command, env=quiet, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as child:
        try:
            while child.poll() is None:
                await deferLater(reactor, _POLL_SECONDS)
        finally:
            child.kill()
        if child.returncode:
            cause = "".join(child.communicate()[1].strip().splitlines()[-1:])
            raise NoModel(f"it cannot be fetched: {cause}")
