"""The models that a server offers, as its routes see them."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

from foredraft.checkpoint import Checkpoint
from foredraft.checkpoint.layout import OLLAMA_PREFIX
from foredraft.drafters import PredictionSource
from foredraft.engine.session import Session
from foredraft.errors import shown
from foredraft.loading.placement import Placement
from foredraft.server.errors import ApiError
from foredraft.server.metrics import Metrics
from foredraft.server.settings import Settings
from foredraft.server.worker import Worker

_MOST_SUGGESTED = 8


@dataclass(frozen=True)
class Details:
    """What front ends show beside a model's name."""

    family: str = "unknown"
    file_format: str = ""
    precision: str = ""
    """The type of most of its weights, such as Q4_K or BF16."""

    @classmethod
    def of(cls, placement: Placement) -> Details:
        origin = placement.origin
        declared = (origin.config.get(key) for key in ("dtype", "torch_dtype"))  # a composite model may have several
        stored = next((dtype for dtype in declared if isinstance(dtype, str)), "")
        precision = stored.replace("float", "f") if placement.weights == "original" else placement.weights
        file_format = "gguf" if isinstance(origin, Checkpoint) and origin.gguf_file else "safetensors"
        return cls(origin.config.text("model_type", default=cls.family), file_format, precision.upper())


@dataclass(eq=False)
class Listing:
    """What is known of a model whether or not it is loaded."""

    names: tuple[str, ...]
    """What clients may call it."""
    max_context: int
    """Memory may cut it short once the model is loaded."""
    parameters: int
    weight_bytes: int
    details: Details = Details()
    loaded: bool = False
    """Whether a request gets it at once. One that is loaded but due to be unloaded does not count."""
    has_chat_template: bool | None = None
    """This and the next are None until it has been loaded once."""
    has_draft: bool | None = None

    def mark_loaded(self, session: Session) -> None:
        self.loaded, self.max_context, self.has_chat_template = True, session.max_context, session.has_chat_template
        guesses = any(not isinstance(source, PredictionSource) for source in session.engine.drafter.sources)
        self.has_draft = guesses and session.options({}).lookahead != 0


@dataclass(frozen=True)
class Hosted:
    """A model that is ready for requests."""

    name: str
    """The one of its names that was asked for."""
    session: Session
    worker: Worker
    defaults: Mapping[str, Any]
    """Keywords of `Session.options`, from the flags."""

    def keywords(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """A request's keywords for `Session.options`, with the defaults for those that are missing or None."""
        own = {name: value for name, value in given.items() if value is not None}
        keywords, variables = {**self.defaults, **own}, dict(self.defaults.get("chat_template_kwargs", {}))
        asked = own.get("chat_template_kwargs", {})
        if not isinstance(asked, Mapping):  # the session refuses it
            return keywords
        # There are two ways to say how much to think, and a request that uses either overrides both.
        if "reasoning_effort" in own or {"reasoning_effort", "enable_thinking"} & asked.keys():
            variables = {k: v for k, v in variables.items() if k not in ("reasoning_effort", "enable_thinking")}
            keywords["reasoning_effort"] = own.get("reasoning_effort")
        if "max_tokens" not in own and isinstance(least := own.get("min_tokens"), int) and "max_tokens" in keywords:
            keywords["max_tokens"] = max(keywords["max_tokens"], least)
        keywords["chat_template_kwargs"] = {**variables, **asked} or None
        return {name: value for name, value in keywords.items() if value is not None}


class Host(ABC):
    """The names, the queue and the metrics of a server. Call it from the event loop only."""

    def __init__(self, listings: Sequence[Listing], settings: Settings) -> None:
        """A request that names no model gets the last of the `listings`."""
        self.metrics = Metrics(lambda: self.worker.occupancy())
        self.worker: Worker = Worker(self.metrics, settings.max_queue, max(each.parameters for each in listings))
        self._listings = {name: listing for listing in listings for name in listing.names}
        self.names = tuple(self._listings)
        self._default_name = listings[-1].names[0]
        self._defaults = settings.defaults

    def resolve(self, name: str | None) -> str:
        """The one of `names` that a request means, or a 404. This is all that is ever done with a client's name."""
        if not name or name in self._listings:
            return name or self._default_name
        if known := next((known for known in self.names if _bare(known) == _bare(name)), None):
            return known
        choices = " or ".join(self.names) if len(self.names) <= _MOST_SUGGESTED else "one that /v1/models lists"
        message = f"the model {shown(name)} is not served here; ask for {choices}"
        raise ApiError(message, 404, code="model_not_found", param="model")

    def listing(self, name: str | None) -> Listing:
        """What is known of the model that a request means, without loading it."""
        return self._listings[self.resolve(name)]

    def check_health(self) -> None:
        self.worker.check_health()

    @asynccontextmanager
    async def use(self, name: str | None) -> AsyncIterator[Hosted]:
        """The model, which stays loaded while the block lasts. Entering may take as long as loading does."""
        name = self.resolve(name)
        async with self._holding(self._listings[name]) as session:
            yield Hosted(name, session, self.worker, self._defaults)

    @property
    def loading(self) -> bool:
        """Whether a thread is busy loading a model. Nothing can stop it."""
        return False

    def _welcome(self, listing: Listing, session: Session) -> None:
        self.worker.adopt(session)
        self.metrics.loaded(listing.names[0])

    @abstractmethod
    def _holding(self, listing: Listing) -> AbstractAsyncContextManager[Session]: ...


class SingleHost(Host):
    """A host of one model, which is loaded already and stays so."""

    def __init__(
        self, session: Session, names: tuple[str, ...], settings: Settings, details: Details | None = None
    ) -> None:
        model = session.engine.target
        listing = Listing(names, session.max_context, model.parameters, model.weight_bytes, details or Details())
        super().__init__([listing], settings)
        self._session = session
        self._welcome(listing, session)
        listing.mark_loaded(session)

    def _holding(self, listing: Listing) -> AbstractAsyncContextManager[Session]:
        return nullcontext(self._session)


def _bare(name: str) -> str:
    """Ollama's clients know nothing of our prefix, and add a tag to a name that has none."""
    return name.removeprefix(OLLAMA_PREFIX).removesuffix(":latest")
