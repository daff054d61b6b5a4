"""What a failed request to an OpenAI-compatible server means, and what to do about it."""

import json
import re
from typing import Any

from agent.llm.proposers.base import PromptTooLong, ServiceError
from agent.llm.redact_keys import redact
from evaluator.text import shorten

_NO_CREDIT = re.compile(
    r"insufficient_quota|credit[_ ]balance|spend_limit|billing_hard_limit|insufficient (credit|balance)", re.I
)
_TOO_LONG = re.compile(
    r"context[ _](length|size|window)|too many tokens|(prompt|input) is too long"
    r"|maximum (number of tokens|model length)",
    re.I,
)
_TOO_LARGE_FOR_THE_RATE = re.compile(r"request too large", re.I)  # a 429 that no wait can mend
_DELAY = re.compile(r'"retryDelay": "(\d+(?:\.\d+)?)s"')  # Gemini gives it in the body, not in a header
_BAD_KEY = re.compile(r"invalid_api_key|api key not valid|API_KEY_INVALID", re.I)


class Fault(Exception):
    """One failed request. `status` is None where no HTTP status says more, as when a connection breaks."""

    def __init__(self, body: Any, status: int | None = None, retry_after: float | None = None) -> None:
        error = body[0] if isinstance(body, list) and body else body  # Gemini wraps its error in a list
        error = error.get("error") or error if isinstance(error, dict) else error
        code = error.get("code") if isinstance(error, dict) else None
        message = error.get("message", error) if isinstance(error, dict) else error
        super().__init__(shorten(redact(" ".join(str(message).split())), 400))
        self.status = status or (code if isinstance(code, int) else None)  # OpenRouter reports errors inside a 200
        self.text = json.dumps(body, default=str)
        delay = _DELAY.search(self.text)
        self.retry_after = float(delay[1]) if delay and retry_after is None else retry_after

    def verdict(self, model: str, url: str) -> ServiceError | None:
        """The error to stop with, or None if trying again can help."""
        said = f"The server said: {self}"
        if self.status == 402 or _NO_CREDIT.search(self.text):
            return ServiceError(f"The account has no credit left. Add some. {said}")
        if "model_not_found" in self.text and self.status == 403:
            return ServiceError(f"The key has no access to the model '{model}'. Check --model. {said}")
        if self.status in (401, 403) or _BAD_KEY.search(self.text):
            return ServiceError(f"{url} refused the key. Set OPENAI_API_KEY to a key for that service. {said}")
        if self.status == 429 and _TOO_LARGE_FOR_THE_RATE.search(self.text):
            return PromptTooLong(
                f"Even the shortest prompt is over the account's rate limit for {model}. "
                f"Lower --reply-tokens, or have the limit raised. {said}"
            )
        if self.status == 413 or (self.status != 429 and _TOO_LONG.search(self.text)):
            return PromptTooLong(f"Even the shortest prompt is too long for {model}. Use a larger context. {said}")
        if self.status == 404 or "model_not_found" in self.text:
            return ServiceError(f"{url} does not know the model '{model}'. Check --model and --base-url. {said}")
        if self.status is None or self.status in (408, 409, 429) or self.status >= 500:
            return None
        return ServiceError(f"{url} refused the request ({self.status}). {said}")
