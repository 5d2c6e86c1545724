"""A request in any of the three APIs as a `Submit`. Pure, so batch lines come here too."""

from collections.abc import Sequence

from pydantic import ValidationError

from tokentape.schemas.api.chat import ChatRequest
from tokentape.schemas.api.messages import MessagesRequest
from tokentape.schemas.api.responses import ResponsesRequest
from tokentape.schemas.base import Json
from tokentape.schemas.chat import Message
from tokentape.schemas.requests import Api
from tokentape.streams.edge.errors import invalid
from tokentape.streams.edge.translate.chat import from_chat
from tokentape.streams.edge.translate.draft import Draft
from tokentape.streams.edge.translate.messages import from_messages
from tokentape.streams.edge.translate.responses import from_responses

__all__ = ["Draft", "translate"]


def translate(api: Api, body: Json, history: Sequence[Message] = ()) -> Draft:
    """Raises `Refusal`. `history` is what a Responses request goes on from."""
    try:
        if api == "chat":
            return from_chat(ChatRequest.model_validate(body))
        if api == "messages":
            return from_messages(MessagesRequest.model_validate(body))
        return from_responses(ResponsesRequest.model_validate(body), history)
    except ValidationError as error:
        raise invalid(error) from None
