"""A response's records, arranged for a person to read."""

from tokentape.schemas.audit import CallRow, ChoiceView, ResponseView, TurnView
from tokentape.schemas.base import Json
from tokentape.schemas.records import Record
from tokentape.streams.audit.pieces import request_of
from tokentape.streams.audit.replay import takes
from tokentape.streams.audit.told import told
from tokentape.streams.audit.trace import trace


def response_view(records: list[Record], calls: list[CallRow], *, traced: bool) -> ResponseView:
    turns = [(record, request) for record in records if (request := request_of(record))]
    _, first = turns[0]
    return ResponseView(
        id=first["id"],
        at=first["at"],
        model=first["model"],
        api=first["api"],
        batch=first.get("batch"),
        conversation=first.get("conversation"),
        ending=records[-1]["deltas"][-1][3] if records[-1]["final"] else None,
        turns=[_turn(record, request, traced) for record, request in turns],
        calls=calls,
    )


def _turn(record: Record, request: Json, traced: bool) -> TurnView:
    chat, prompting, generations = request["chat"], record["prompting"], record["generations"]
    choices = [
        ChoiceView(ids=raw["ids"], texts=raw["texts"], stop=raw["reason"], told=message)
        for raw, message in zip(generations, told(record["deltas"], len(generations)), strict=True)
    ]
    for take in takes(record) if traced else ():
        try:
            choices[take.choice]["trace"] = trace(take)
        except ValueError:  # Today's parser cannot load the format; the rest is still worth seeing.
            break
    return TurnView(
        turn=request["turn"],
        at=request["at"],
        messages=chat["messages"],
        tools=chat["tools"],
        tool_choice=chat["tool_choice"],
        prompting=prompting and {key: prompting[key] for key in prompting if key != "prompt_ids"},
        prompt_tokens=record["deltas"][0][3]["prompt_tokens"],
        takeovers=record["takeovers"],
        choices=choices,
    )
