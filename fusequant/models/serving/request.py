"""What is asked of the engine, and what comes back."""

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple, Self, TypeGuard

from transformers import GenerationConfig

from fusequant.errors import FuseQuantError

MOST_LOGPROBS, MOST_STOPS, LONGEST_STOP = 20, 16, 256
FinishReason = Literal["stop", "length", "error"]
# Whether it is whole, its least value, and its largest.
_RANGES = {
    "top_p": (False, 0, 1),
    "top_k": (True, 0, 2**31 - 1),
    "min_p": (False, 0, 1),
    "repetition_penalty": (False, 0.001, 1000),
    "frequency_penalty": (False, -2, 2),
    "presence_penalty": (False, -2, 2),
    "seed": (True, -(2**63), 2**63 - 1),
    "max_tokens": (True, 1, 2**31 - 1),
    "logprobs": (True, 0, MOST_LOGPROBS),
}
_OF_THE_MODEL = ("top_k", "top_p", "min_p", "repetition_penalty")


class BadSetting(FuseQuantError):
    """It keeps the name apart, since a flag and a field spell it differently."""

    def __init__(self, name: str, rule: str, value: object) -> None:
        self.name, self.complaint = name, f"must be {rule}; not {value!r:.60}"
        super().__init__(f"{name} {self.complaint}")


def _is_number(value: object, is_whole: bool = False) -> TypeGuard[float]:
    return isinstance(value, int if is_whole else int | float) and not isinstance(value, bool)


@dataclass(frozen=True)
class SamplingParams:
    """The defaults change no score. Without `max_tokens`, an answer may fill the window."""

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    logit_bias: tuple[tuple[int, float], ...] = ()
    seed: int | None = None
    stop: tuple[str, ...] = ()
    max_tokens: int | None = None
    logprobs: int | None = None  # how many of the likeliest tokens to report beside the chosen one

    def __post_init__(self) -> None:
        if not (_is_number(self.temperature) and (self.temperature == 0 or 1e-3 <= self.temperature <= 1e3)):
            raise BadSetting("temperature", "0, or from 0.001 to 1000", self.temperature)
        for name, (is_whole, least, most) in _RANGES.items():
            value = getattr(self, name)
            if value is not None and not (_is_number(value, is_whole) and least <= value <= most):
                raise BadSetting(name, f"a {'whole ' * is_whole}number from {least} to {most}", value)
        if not isinstance(self.stop, tuple) or len(self.stop) > MOST_STOPS:
            raise BadSetting("stop", f"at most {MOST_STOPS} strings", self.stop)
        for stop in self.stop:
            if not (isinstance(stop, str) and 0 < len(stop) <= LONGEST_STOP):
                raise BadSetting("stop", f"text of 1 to {LONGEST_STOP} characters", stop)
        for _, bias in self.logit_bias:
            if not (math.isfinite(bias) and abs(bias) <= 100):
                raise BadSetting("logit_bias", "from -100 to 100 for each token", bias)

    def updated(self, settings: Mapping[str, object]) -> Self:
        """With those of `settings` that are fields and have a value, as JSON gives them."""
        changes = {name: settings[name] for name in vars(self) if settings.get(name) is not None}
        for name, value in changes.items():
            if name in _RANGES and _RANGES[name][0] and isinstance(value, float) and value.is_integer():
                changes[name] = int(value)  # as a table with gaps is exported
        if isinstance(stop := changes.get("stop"), str | list):
            changes["stop"] = (stop,) if isinstance(stop, str) else tuple(stop)
        return dataclasses.replace(self, **changes)  # type: ignore[arg-type]

    def following(self, config: GenerationConfig) -> Self:
        """With what a model's generation config sets, apart from the temperature."""
        try:
            return self.updated({name: getattr(config, name) for name in _OF_THE_MODEL} | {"stop": config.stop_strings})
        except BadSetting as error:
            raise FuseQuantError(f"in the model's generation_config.json, {error}") from error

    @property
    def has_penalties(self) -> bool:
        return bool(self.repetition_penalty != 1 or self.frequency_penalty or self.presence_penalty or self.logit_bias)

    def __str__(self) -> str:
        """The settings that have an effect."""
        names = ("temperature", "top_k", "top_p", "min_p", "seed") if self.temperature else ()
        shown = [
            f"{name.replace('_', '-')} {getattr(self, name)}"
            for name in (*names, "repetition_penalty")
            if getattr(self, name) != getattr(SamplingParams, name)
        ]
        return ", ".join(["greedy"] * (not self.temperature) + shown + [f"stop {stop!r}" for stop in self.stop])


@dataclass(frozen=True)
class Request:
    """`continues` says that the answer goes on from the prompt's text, and so keeps a space at its start."""

    id: int
    prompt: list[int]
    params: SamplingParams
    continues: bool = False
    shown_tokens: tuple[int, ...] = ()  # special ones that stay in the text, for a parser


class Logprobs(NamedTuple):
    """Of the model's own distribution, before penalties and temperature."""

    token: int
    logprob: float
    top: list[tuple[int, float]]


class Output(NamedTuple):
    """A request has one for each new token, or one for an error. The last has a `finish_reason`."""

    id: int
    text: str = ""
    finish_reason: FinishReason | None = None
    logprobs: Logprobs | None = None
    cached_tokens: int = 0  # of the prompt, which were not computed again
    error: str = ""
