"""Messages that a client sends on the websocket, and the body of `POST /v1/tickets`."""

from typing import Self

from pydantic import Field, model_validator

from tokentape.schemas.api.common import Cursor, Name, Sent


class Subscribe(Sent):
    response_id: Name | None = None
    conversation: Name | None = None
    batch: Name | None = None
    tool_calls: bool = False
    all: bool = False
    starting_after: Cursor = -1
    cursor: str | None = Field(None, max_length=1 << 18)
    snapshot: bool = False
    caught_up: bool = False
    deltas: bool = False

    @model_validator(mode="after")
    def _one_subject(self) -> Self:
        subjects = (self.response_id, self.conversation, self.batch, self.tool_calls, self.all)
        if sum(map(bool, subjects)) != 1:
            raise ValueError("give one of response_id, conversation, batch, tool_calls and all")
        if self.cursor is not None if self.response_id else self.starting_after >= 0:
            raise ValueError("one response resumes by starting_after, anything else by cursor")
        if self.snapshot and (self.deltas or self.tool_calls):
            raise ValueError("snapshot does not go with deltas or tool_calls")
        return self


class Cancel(Sent):
    response_id: Name


class TicketRequest(Sent):
    expires_in: int = Field(300, ge=1, le=3600)
    response_id: Name | None = None
    conversation: Name | None = None
    batch: Name | None = None

    @model_validator(mode="after")
    def _one_subject_at_most(self) -> Self:
        if sum(map(bool, (self.response_id, self.conversation, self.batch))) > 1:
            raise ValueError("give at most one of response_id, conversation and batch")
        return self
