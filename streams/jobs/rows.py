"""The lines of a batch's output and error files."""

from collections.abc import Mapping
from typing import Any

from tokentape.schemas.base import Failure, Json
from tokentape.schemas.files import Row
from tokentape.schemas.ids import digest
from tokentape.schemas.jobs import Tally
from tokentape.schemas.requests import BatchLine


def reply_row(
    batch: str, line: BatchLine, response_id: str, body: Json, usage: Mapping[str, Any]
) -> Row:
    response = {"status_code": 200, "request_id": response_id, "body": body}
    return _row(batch, line.number, line.custom_id, response, None, usage)


def failure_row(
    batch: str,
    number: int,
    custom_id: str | None,
    failure: Failure,
    *,
    response_id: str | None = None,
    usage: Mapping[str, Any] | None = None,
    side_effects: bool = False,
) -> Row:
    """`side_effects` warns that the line may have run a tool that is not safe to run again."""
    cause = {"code": failure.code, "message": failure.message, "param": failure.param}
    error = {
        **cause,
        "message": f"Line {number}: {failure.message}",
        "line": number,
        "side_effects": side_effects,
    }
    response = None
    if not failure.code.startswith("batch_"):
        kind = "server_error" if failure.status >= 500 else "invalid_request_error"
        response = {
            "status_code": failure.status,
            "request_id": response_id or _row_id(batch, number),
            "body": {"error": {**cause, "type": kind}},
        }
    elif response_id:
        error["response_id"] = response_id
    return _row(batch, number, custom_id, response, error, usage or {})


def halted(reason: str) -> Failure:
    """Why a line of a cancelled or expired batch has no reply."""
    what = "expired" if reason == "expired" else "was cancelled"
    message = f"The batch {what} before this request was finished."
    return Failure(status=408, code=f"batch_{reason}", message=message)


def tally_of(row: Row) -> Tally:
    is_failed = row["result"]["error"] is not None
    return Tally(completed=int(not is_failed), failed=int(is_failed), usage=row["usage"])


def _row(
    batch: str,
    number: int,
    custom_id: str | None,
    response: Json | None,
    error: Json | None,
    usage: Mapping[str, Any],
) -> Row:
    result = {
        "id": _row_id(batch, number),
        "custom_id": custom_id,
        "response": response,
        "error": error,
    }
    return Row(number=number, usage=dict(usage), result=result)


def _row_id(batch: str, number: int) -> str:
    return f"batch_req_{digest(batch, str(number))[:24]}"
