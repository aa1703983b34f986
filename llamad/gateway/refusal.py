"""An answer that the gateway gives itself, in place of a model's."""

import json

_TYPES = {401: "authentication_error", 403: "permission_error", 404: "not_found_error", 429: "rate_limit_error"}


class Refusal(Exception):
    def __init__(self, status: int, message: str, code: str | None = None, headers: bytes = b"") -> None:
        super().__init__(message)
        self.status, self.code = status, code
        self.headers = headers
        if status == 429:
            self.headers += b"Retry-After: 5\r\n"

    def body(self) -> bytes:
        """Return the error as JSON in OpenAI's shape, with the one extra field that Anthropic's has."""
        kind = _TYPES.get(self.status, "invalid_request_error" if self.status < 500 else "server_error")
        error = {"message": str(self), "type": kind, "param": None, "code": self.code}
        return json.dumps({"type": "error", "error": error}).encode()


class ClientLeft(Exception):
    pass
