"""Failures, in each API's own shape."""

import logging
import traceback

from pydantic import ValidationError
from starlette.exceptions import HTTPException

from tokentape.schemas.base import Failure, Json, Refusal
from tokentape.schemas.requests import Api
from tokentape.streams.log.base import LogUnavailable, ValueTooLarge

logger = logging.getLogger(__name__)

_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
}


def not_found(response_id: str) -> Refusal:
    return Refusal(f"No response has the id {response_id[:80]!r}.", status=404, code="not_found")


def refusal(failure: Failure) -> Refusal:
    return Refusal(failure.message, status=failure.status, code=failure.code, param=failure.param)


def invalid(error: ValidationError) -> Refusal:
    """The first fault, named by its field."""
    fault = error.errors(include_url=False, include_input=False)[0]
    message = fault["msg"].removeprefix("Value error, ")[:500]
    if fault["type"] == "union_tag_invalid":
        sent, known = fault["ctx"]["tag"][:80], fault["ctx"]["expected_tags"]
        message = f"the type {sent!r} is not supported. These are: {known}."
    param = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in fault["loc"])
    param = param.removeprefix(".")[:200]
    return Refusal(f"{param}: {message}" if param else message, param=param or None)


def failure_of(error: Exception) -> Failure:
    """What to tell the client. An error that is nobody's fault but ours is also logged."""
    match error:
        case Refusal():
            return error.failure
        case ValidationError():
            return invalid(error).failure
        case HTTPException():
            code = "not_found" if error.status_code == 404 else "invalid_request"
            return Failure(status=error.status_code, code=code, message=error.detail)
        case ValueTooLarge():
            return Failure(status=413, code="request_too_large", message=str(error))
        case LogUnavailable():
            message = "The log is unavailable. Try again shortly."
            return Failure(status=503, code="log_unavailable", message=message)
    # An error's own text may quote a request, and content stays out of the logs.
    frames = "".join(traceback.format_tb(error.__traceback__))
    logger.error("unexpected %s\n%s", type(error).__name__, frames)
    return Failure(status=500, code="server_error", message="The server failed unexpectedly.")


def error_body(failure: Failure, api: Api = "responses") -> Json:
    server_side = "api_error" if api == "messages" else "server_error"
    otherwise = server_side if failure.status >= 500 else "invalid_request_error"
    if api == "messages":
        kind = _TYPES.get(failure.status, otherwise)
        error = {"type": kind, "message": failure.message, "code": failure.code}
        return {"type": "error", "error": error}
    return {
        "error": {
            "type": _TYPES[failure.status] if failure.status in (401, 403, 429) else otherwise,
            "message": failure.message,
            "code": failure.code,
            "param": failure.param,
        }
    }


def error_event(failure: Failure) -> Json:
    """An error event. The flat fields are the SDK's type for it; the nested one makes it raise."""
    flat = {"code": failure.code, "message": failure.message, "param": failure.param}
    return {"type": "error", "status": failure.status, **flat, **error_body(failure)}


def error_headers(failure: Failure) -> dict[str, str]:
    if failure.status in (429, 503):
        return {"retry-after": "1"}
    if failure.status == 401:
        return {"www-authenticate": "Bearer"}
    # The SDKs retry a 409 unless told otherwise.
    return {"x-should-retry": "false"} if failure.status == 409 else {}
