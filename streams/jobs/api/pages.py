"""Lists, as OpenAI's SDK pages through them."""

from collections.abc import Callable, Sequence
from typing import Literal, TypeVar

from pydantic import Field
from starlette.requests import Request

from tokentape.schemas.base import Json, Refusal, Value
from tokentape.schemas.facts import Fact
from tokentape.streams.edge.bodies import JsonResponse

F = TypeVar("F", bound=Fact)


class Paging(Value):
    limit: int = Field(ge=1, le=10_000)
    after: str | None = None
    order: Literal["asc", "desc"]


def page(
    request: Request,
    oldest_first: Sequence[F],
    show: Callable[[F], Json],
    *,
    limit: int,
    order: Literal["asc", "desc"],
) -> JsonResponse:
    paging = Paging.model_validate({"limit": limit, "order": order, **request.query_params})
    facts = oldest_first if paging.order == "asc" else oldest_first[::-1]
    # A client that deletes or approves as it goes names an item that is gone, like all before it.
    start = next((at + 1 for at, fact in enumerate(facts) if fact.name == paging.after), 0)
    data = [show(fact) for fact in facts[start : start + paging.limit]]
    return JsonResponse(
        {
            "object": "list",
            "data": data,
            "first_id": data[0]["id"] if data else None,
            "last_id": data[-1]["id"] if data else None,
            "has_more": start + paging.limit < len(facts),
        }
    )


def missing(what: str, name: str, param: str | None = None) -> Refusal:
    message = f"No {what} has the id {name[:80]!r}."
    return Refusal(message, status=404, code="not_found", param=param)
