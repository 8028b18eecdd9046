"""The bodies of OpenAI's requests, and its errors. Unknown fields are ignored, and unsupported ones refused."""

from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, JsonValue, ValidationError

from fusequant.errors import FuseQuantError
from fusequant.models.generation.prompts import Message, TooLong
from fusequant.models.serving.engine import Stopped
from fusequant.models.serving.request import BadSetting, SamplingParams

MOST_CHOICES = 128
# These change nothing at the values listed, and can't be honoured at any other.
_UNSUPPORTED: dict[str, tuple[object, ...]] = {
    "echo": (False,),
    "suffix": ("",),
    "best_of": (1,),
    "response_format": ({"type": "text"},),
    "tool_choice": ("auto", "none"),
    "functions": ([],),
    "modalities": (["text"],),
}


class ApiError(FuseQuantError):
    def __init__(self, status: int, message: str, code: str | None = None, param: str | None = None) -> None:
        super().__init__(message)
        self.status, self.code, self.param = status, code, param

    @classmethod
    def of(cls, error: FuseQuantError) -> "ApiError":
        if isinstance(error, ApiError):
            return error
        code = "context_length_exceeded" if isinstance(error, TooLong) else None
        param = error.name if isinstance(error, BadSetting) else None
        return cls(503 if isinstance(error, Stopped) else 400, str(error), code, param)

    def as_json(self) -> dict[str, object]:
        kind = "server_error" if self.status >= 500 else "rate_limit_error" if self.status == 429 else None
        fields = {"message": str(self), "type": kind or "invalid_request_error", "param": self.param, "code": self.code}
        return {"error": fields}


class _Strict(BaseModel):
    model_config = ConfigDict(strict=True, extra="allow")


class _StreamOptions(_Strict):
    include_usage: bool | None = None


class Body(_Strict):
    """`SamplingParams` checks the fields that are its own."""

    model: str | None = None
    n: Annotated[int, Field(ge=1, le=MOST_CHOICES)] | None = None
    stream: bool | None = None
    stream_options: _StreamOptions | None = None
    logit_bias: dict[Annotated[str, Field(pattern=r"^[0-9]{1,9}$")], float] | None = None

    @classmethod
    def parse(cls, content: bytes) -> Self:
        try:
            body = cls.model_validate_json(content)
        except ValidationError as error:
            fault = error.errors(include_input=False)[0]
            place = [str(part)[:60] for part in fault["loc"]]
            message = f"{'.'.join(place) or 'the body'}: {fault['msg']}"
            raise ApiError(400, message, param=place[0] if place else None) from None
        for name, allowed in _UNSUPPORTED.items():
            if (value := body.others.get(name)) is not None and value not in allowed:
                choices = " or ".join(map(repr, allowed))
                raise ApiError(400, f"{name} is supported only as {choices}", "unsupported_value", name)
        return body

    @property
    def others(self) -> dict[str, object]:
        return self.model_extra or {}

    def _settings(self) -> dict[str, object]:
        bias = tuple((int(token), value) for token, value in (self.logit_bias or {}).items())
        top_k = self.others.get("top_k")
        return self.others | {"logit_bias": bias, "top_k": 0 if top_k == -1 else top_k}  # vLLM's way to say all

    def params(self, defaults: SamplingParams) -> SamplingParams:
        """A request's stop strings add to the server's."""
        params = defaults.updated(self._settings())
        return params.updated({"stop": list(dict.fromkeys((*defaults.stop, *params.stop)))})


class CompletionBody(Body):
    prompt: JsonValue

    def prompts(self) -> list[str | list[int]]:
        def is_one(value: object) -> bool:
            return isinstance(value, str) or (isinstance(value, list) and all(type(id) is int for id in value))

        prompts = self.prompt if isinstance(self.prompt, list) and not is_one(self.prompt) else [self.prompt]
        if not all(map(is_one, prompts)):
            raise ApiError(400, "prompt must be a string, a list of token ids, or a list of either", param="prompt")
        return prompts  # type: ignore[return-value]


class _Function(_Strict):
    name: str


class _Tool(_Strict):
    type: Literal["function"]
    function: _Function


class ChatBody(Body):
    messages: list[JsonValue]
    tools: list[_Tool] | None = None
    logprobs: bool | None = None
    top_logprobs: int | None = None
    max_completion_tokens: int | None = None
    parallel_tool_calls: bool | None = None
    chat_template_kwargs: dict[str, JsonValue] | None = None

    def offered_tools(self) -> list[Message]:
        return [] if self.others.get("tool_choice") == "none" else [tool.model_dump() for tool in self.tools or ()]

    def _settings(self) -> dict[str, object]:
        if self.top_logprobs and not self.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true", param="top_logprobs")
        limit = {} if self.max_completion_tokens is None else {"max_tokens": self.max_completion_tokens}
        return super()._settings() | limit | {"logprobs": (self.top_logprobs or 0) if self.logprobs else None}
