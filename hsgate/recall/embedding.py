"""A small embedding model on one core of the CPU. It is imported only once a model is there, since it is large."""

from itertools import combinations
from pathlib import Path
from statistics import fmean

import numpy as np
import onnxruntime
from tokenizers import Tokenizer

from hsgate.recall.model_files import TOKENIZER, weights_in
from hsgate.recall.vectors import Vector

_MOST_TOKENS, _MOST_CHARACTERS = 64, 400
_WORDS_OF_MANY_LANGUAGES = "привет 日本語 ภาษา ქართული"
_UNRELATED = (
    "The boiler needs a new valve.",
    "Who won the match?",
    "She speaks Greek.",
    "Add two eggs.",
    "Buy shares.",
)
_USUAL_SIMILARITY = 0.1  # Of unrelated sentences, in the models for which the thresholds were chosen.


class OnnxEmbedder:
    def __init__(self, folder: Path) -> None:
        tokenizer = Tokenizer.from_file(folder / TOKENIZER)
        tokenizer.padding = tokenizer.truncation = None
        self._tokenizer = tokenizer.compile()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.enable_cpu_mem_arena, options.log_severity_level = 1, False, 3
        self._session = onnxruntime.InferenceSession(weights_in(folder), options, ["CPUExecutionProvider"])
        self._inputs = [each.name for each in self._session.get_inputs()]

        # A vocabulary for English spells other scripts letter by letter, or not at all.
        foreign = self._tokenizer.encode(_WORDS_OF_MANY_LANGUAGES).ids
        self.is_multilingual = len(foreign) < len(_WORDS_OF_MANY_LANGUAGES) / 2
        similarity = fmean(float(a @ b) for a, b in combinations(map(self.embed, _UNRELATED), 2))
        self.baseline = max(similarity - _USUAL_SIMILARITY, 0)

    def embed(self, text: str) -> Vector:
        ids = self._tokenizer.encode(text[:_MOST_CHARACTERS].encode(errors="replace").decode()).ids
        batch = np.array([ids[:-1][: _MOST_TOKENS - 1] + ids[-1:]])
        given = {"input_ids": batch, "attention_mask": np.ones_like(batch), "token_type_ids": np.zeros_like(batch)}
        mean = self._session.run(None, {name: given[name] for name in self._inputs})[0][0].mean(axis=0)
        unit: Vector = mean / np.linalg.norm(mean)
        return unit
