"""OpenAI's Responses API."""

from orjson import dumps

from tokentape.schemas.base import Failure, Json
from tokentape.streams.edge.errors import error_body, error_event
from tokentape.streams.edge.render.base import Item, Renderer, Step

_ID_PREFIXES = {"reasoning": "rs", "content": "msg", "call_args": "fc", "approval": "mcpr"}
_TEXT_EVENTS = {"reasoning": "reasoning_text", "content": "output_text"}
_CALL_EVENTS = {
    "call_dispatched": "mcp_call.in_progress",
    "call_returned": "mcp_call.completed",
    "call_failed": "mcp_call.failed",
}


def sse(event: Json) -> bytes:
    """One of our own events, which has no number and so moves no cursor."""
    return b"event: %s\ndata: %s\n\n" % (event["type"].encode(), dumps(event))


class ResponsesRenderer(Renderer):
    def __init__(self, request: Json) -> None:
        super().__init__(request)
        if request["background"]:  # It may queue for hours, and its client needs the id now.
            self.events.append(numbered(0, "created", {"response": self._response("queued")}))

    def reply(self) -> Json:
        return self._response(self._status())

    def interruption(self, failure: Failure, cursor: int) -> bytes:
        fields = {"response_id": self.request["id"], "sequence_number": cursor}
        return sse({**error_event(failure), **fields})

    def _begin(self) -> list[bytes]:
        fields = {"response": self._response("in_progress")}
        unsent = list(enumerate(("created", "in_progress")))[len(self.events) :]
        return [numbered(number, name, fields) for number, name in unsent]

    def _piece(self, item: Item, text: str, logprobs: list[Json] | None) -> bytes:
        number = len(self.events)
        if logprobs and item.kind == "content":
            fields = {**self._address(item), "delta": text, "logprobs": logprobs}
            return numbered(number, "output_text.delta", fields)
        return item.template % (number, dumps(text), number)

    def _word(self, step: Step, item: Item) -> bytes:
        fields = self._address(item)
        match step:
            case "item_added" | "item_done":
                if step == "item_added":
                    item.template = self._template(item)
                name = step.replace("item_", "output_item.")
                fields = {"output_index": fields["output_index"], "item": self._item(item)}
            case "part_added" | "part_done":
                name = step.replace("part_", "content_part.")
                fields["part"] = _part(item)
            case "text_done":
                name = f"{_stem(item)}.done"
                fields["text"] = item.text
                if item.kind == "content":
                    fields["logprobs"] = item.logprobs
            case "arguments_done":
                name = f"{_stem(item)}.done"
                fields |= self._call(item)
            case _:
                name = _CALL_EVENTS[step]
        return numbered(len(self.events), name, fields)

    def _end(self) -> list[bytes]:
        response = self.reply()
        fields: Json = {"response": response}
        if response["status"] == "failed" and self.failure:
            fields |= error_body(self.failure)  # Without it the SDK yields this event and goes on.
        # The API has no event for a cancelled response.
        name = "incomplete" if response["status"] == "cancelled" else response["status"]
        return [numbered(len(self.events), name, fields)]

    def _template(self, item: Item) -> bytes:
        kind = f"response.{_stem(item)}.delta"
        fields = {"type": kind, **self._address(item)}
        if item.kind == "content":
            fields["logprobs"] = []
        return b'id: %%d\nevent: %s\ndata: %s,"delta":%%b,"sequence_number":%%d}\n\n' % (
            kind.encode(),
            dumps(fields)[:-1],
        )

    def _item_id(self, kind: str, position: int) -> str:
        return f"{_ID_PREFIXES[kind]}_{self.request['id'].removeprefix('resp_')}_{position}"

    def _address(self, item: Item) -> Json:
        # A hosted call goes by its call id, which is also what its tool and its approver see.
        hosted = item.kind == "call_args" and item.label is not None
        item_id = item.call_id if hosted else self._item_id(item.kind, item.position)
        address = {"item_id": item_id, "output_index": item.position}
        return {**address, "content_index": 0} if item.kind in _TEXT_EVENTS else address

    def _call(self, item: Item) -> Json:
        """A function of a namespace gets back the two names that it was declared with."""
        names = self.request["echo"].get("namespaced", {}).get(item.name, {"name": item.name})
        return {**names, "arguments": item.text}

    def _item(self, item: Item) -> Json:
        shown: Json = {"id": self._address(item)["item_id"], "status": item.status}
        if item.choice:
            shown["choice"] = item.choice
        if item.kind in _TEXT_EVENTS:
            shown["content"] = [_part(item)] if item.pieces else []
            if item.kind == "reasoning":
                return {"type": "reasoning", **shown, "summary": []}
            return {"type": "message", **shown, "role": "assistant"}
        shown |= self._call(item)
        if item.label is None:
            return {"type": "function_call", **shown, "call_id": item.call_id}
        shown["server_label"] = item.label
        if item.kind == "approval":
            del shown["status"]
            return {"type": "mcp_approval_request", **shown, "call_id": item.call_id}
        if item.approval is not None:
            shown["approval_request_id"] = self._item_id("approval", item.approval)
        if item.status == "failed":
            error = {"type": "mcp_tool_execution_error", "content": item.result}
            return {"type": "mcp_call", **shown, "output": None, "error": error}
        return {"type": "mcp_call", **shown, "output": item.result, "error": None}

    def _status(self) -> str:
        if self.ending is None:
            return "in_progress" if self.counts else "queued"
        if self.ending["status"] == "completed" and any(map(self.has_cut_call, self.stops)):
            return "incomplete"
        return self.ending["status"]

    def _response(self, status: str) -> Json:
        request = self.request
        chat, echo = request["chat"], request["echo"]
        sampling = chat["sampling"]
        conversation = request.get("conversation") if not echo.get("chained") else None
        functions = [
            {"type": "function", "parameters": None, "strict": None, **tool["function"]}
            for tool in chat["tools"]
            if tool["function"]["name"] not in request["hosted"]
        ]
        return {
            "id": request["id"],
            "object": "response",
            "created_at": request["at"] // 1000,
            "status": status,
            "model": request["model"],
            "output": [self._item(item) for item in self.items],
            **self._outcome(status),
            "background": request["background"],
            "store": request["store"],
            "conversation": conversation and {"id": conversation},
            "previous_response_id": echo.get("previous_response_id"),
            "instructions": chat["messages"][0]["content"] if echo.get("instructions") else None,
            "metadata": echo.get("metadata", {}),
            "tools": functions + echo.get("mcp", []),
            "tool_choice": _tool_choice(chat["tool_choice"]),
            "parallel_tool_calls": chat["parallel_tool_calls"],
            "text": {"format": _text_format(chat.get("response_format"))},
            "reasoning": {"effort": chat.get("reasoning_effort"), "summary": None},
            "max_output_tokens": sampling.get("max_tokens"),
            "temperature": sampling.get("temperature"),
            "top_p": sampling.get("top_p"),
            "top_logprobs": sampling.get("logprobs", 0),
            "truncation": "disabled",
        }

    def _outcome(self, status: str) -> Json:
        outcome: Json = dict.fromkeys(("completed_at", "error", "incomplete_details", "usage"))
        if self.ending is None:
            return outcome
        if status == "completed":
            outcome["completed_at"] = self.ending["at"] // 1000
        elif status == "failed" and (failure := self.failure):
            # The SDK's type allows a fixed set of codes, and of reasons below. Ours is the cause.
            code = "server_error" if failure.status >= 500 else "invalid_prompt"
            outcome["error"] = {"code": code, "message": failure.message, "cause": failure.code}
        else:
            cause = self.ending.get("reason") or (
                "malformed_call" if self.ending["status"] == "completed" else status
            )
            reason = cause if cause == "max_output_tokens" else None
            outcome["incomplete_details"] = {"reason": reason, "cause": cause}
        usage = self.usage
        outcome["usage"] = {
            "input_tokens": usage["input"],
            "input_tokens_details": {"cached_tokens": usage["cached"], "cache_write_tokens": 0},
            "output_tokens": usage["output"],
            "output_tokens_details": {"reasoning_tokens": usage["reasoning"]},
            "total_tokens": usage["input"] + usage["output"],
        }
        return outcome


def numbered(number: int, name: str, fields: Json) -> bytes:
    return b"id: %d\n" % number + sse(
        {"type": f"response.{name}", **fields, "sequence_number": number}
    )


def _stem(item: Item) -> str:
    call = "function_call_arguments" if item.label is None else "mcp_call_arguments"
    return _TEXT_EVENTS.get(item.kind, call)


def _part(item: Item) -> Json:
    if item.kind == "reasoning":
        return {"type": "reasoning_text", "text": item.text}
    return {"type": "output_text", "text": item.text, "annotations": [], "logprobs": item.logprobs}


def _tool_choice(choice: str | Json) -> str | Json:
    return choice if isinstance(choice, str) else {"type": "function", **choice["function"]}


def _text_format(response_format: Json | None) -> Json:
    if response_format is None:
        return {"type": "text"}
    return {"type": response_format["type"], **response_format.get("json_schema", {})}
