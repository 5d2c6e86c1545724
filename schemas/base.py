"""What every schema shares."""

from typing import Any

from pydantic import BaseModel, ConfigDict

Json = dict[str, Any]

LOG_VERSION = 1
"""Every value on a log carries this as `v`."""


class Value(BaseModel):
    """An immutable value. Unknown keys are skipped, so a newer writer may add optional ones."""

    model_config = ConfigDict(frozen=True, extra="ignore")

    def to_json(self) -> Json:
        return self.model_dump(mode="json", exclude_none=True)


class Failure(Value):
    """Why a request was refused or a response ended early, in a form each API can render."""

    status: int
    code: str
    message: str
    param: str | None = None


class Refusal(Exception):
    """A request that cannot be served. The message is shown to the client."""

    def __init__(
        self,
        message: str,
        *,
        status: int = 400,
        code: str = "invalid_request",
        param: str | None = None,
    ) -> None:
        super().__init__(message)
        self.failure = Failure(status=status, code=code, message=message, param=param)


class OperatorError(Exception):
    """A fault that whoever runs the command can mend. It is shown as one line, no traceback."""
