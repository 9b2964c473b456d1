"""Whether memory work would cost a person a reload on Ollama. It follows Ollama's scheduler, as its source has it."""

from dataclasses import dataclass, field

from hsgate.hindsight.jobs import ModelJob
from hsgate.queue.model import Json

_RUNNER_OPTIONS = ("num_ctx", "num_batch", "num_gpu", "main_gpu", "use_mmap", "num_thread")
_DEFAULT_CONTEXT, _BATCH_FOR_THAT = 4096, 512  # With more context, Ollama picks a larger batch.
_MOST_MODELS = 64


@dataclass(frozen=True, slots=True)
class Load:
    """What a request needs loaded. Ollama reloads a model if any of these options changes."""

    model: str
    options: Json


def load_for(request: Json) -> Load | None:
    model, options = request.get("model"), request.get("options")
    if not isinstance(model, str):
        return None
    given = options if isinstance(options, dict) else {}
    return Load(_full_name(model), {name: given[name] for name in _RUNNER_OPTIONS if given.get(name) is not None})


@dataclass
class LoadedModels:
    of_people: dict[str, Load] = field(default_factory=dict)
    """The models that people have asked for, for as long as they stay loaded."""
    of_memory: dict[ModelJob, Load] = field(default_factory=dict)
    _contexts: dict[str, int] = field(default_factory=dict)
    _fit_together: set[tuple[str, str]] = field(default_factory=set)

    def note_person(self, load: Load) -> None:
        if len(self.of_people) >= _MOST_MODELS:
            del self.of_people[next(iter(self.of_people))]
        self.of_people[load.model] = load

    def note_loaded(self, listed: list[Json]) -> None:
        """Learn from `/api/ps`, as it is while no person's request is running."""
        loaded = {_full_name(each["name"]): each.get("context_length") for each in listed}
        self.of_people = {name: load for name, load in self.of_people.items() if name in loaded}
        self._contexts |= {name: context for name in self.of_people if (context := loaded[name])}
        self._fit_together |= {(one, other) for one in loaded for other in loaded if one != other}

    @property
    def memory_would_reload(self) -> bool:
        """Whether it may. Nothing shows that two models fit, until they have been seen loaded together."""
        return any(
            not (self._is_same_runner(own, theirs) or (own.model, theirs.model) in self._fit_together)
            for own in self.of_memory.values()
            for theirs in self.of_people.values()
        )

    def is_needed_by_a_person(self, load: Load) -> bool:
        theirs = self.of_people.get(load.model)
        return theirs is not None and self._is_same_runner(load, theirs)

    def _is_same_runner(self, own: Load, theirs: Load) -> bool:
        context = theirs.options.get("num_ctx") or self._contexts.get(theirs.model, _DEFAULT_CONTEXT)
        chosen: Json = {} if "num_ctx" in theirs.options else {"num_ctx": context}
        if isinstance(context, int) and context <= _DEFAULT_CONTEXT:
            chosen["num_batch"] = _BATCH_FOR_THAT
        return own.model == theirs.model and chosen | own.options == chosen | theirs.options


def _full_name(model: str) -> str:
    return model.lower() if ":" in model else f"{model.lower()}:latest"
