"""The archiver's fold: tape frames and their deltas in, records out."""

from dataclasses import dataclass
from typing import Any

from tokentape.schemas.base import Json
from tokentape.schemas.deltas import DeltaFrame, Mark
from tokentape.schemas.records import Generation, Record
from tokentape.schemas.tokens import Frame
from tokentape.streams.unreadable import MISSHAPEN


@dataclass(slots=True)
class Draft:
    record: Record
    turn: int
    began: Mark
    is_archived: bool


class RecordJoin:
    """Can start at any `Mark`: what began before it is ignored, having been archived already."""

    def __init__(self) -> None:
        self._drafts: dict[str, Draft] = {}

    @property
    def oldest(self) -> Mark | None:
        """Where the oldest turn without a record began."""
        return next((draft.began for draft in self._drafts.values()), None)

    def apply(self, deltas: DeltaFrame, tape: Frame | None, before: Mark) -> list[Record]:
        """The records that this frame completes. Its tape frame is None if that has expired."""
        closed: dict[str, Draft] = {}
        records = self._add_deltas(deltas, before, closed)
        if tape:
            drafts = self._drafts | closed if closed else self._drafts
            for entry in tape["entries"]:
                try:
                    _add_entry(entry, tape["at"], drafts)
                except MISSHAPEN:
                    continue  # The tape's fold has reported it, and failed its response.
        return records

    def _add_deltas(
        self, frame: DeltaFrame, before: Mark, closed: dict[str, Draft]
    ) -> list[Record]:
        records = []
        for response_id, seq, deltas in frame["groups"]:
            kind, _, _, value = deltas[0]
            if kind == "opened":
                self._drafts.pop(response_id, None)
                self._drafts[response_id] = _draft(response_id, seq or 0, value["request"], before)
            elif kind == "note" or (kind == "ended" and value["while_paused"]):
                record = _blank(response_id, seq or 0)
                record["deltas"], record["final"] = deltas, kind == "ended"
                record["offsets"] = [frame["end"]] * len(deltas)
                records.append(record)
                continue
            if (draft := self._drafts.get(response_id)) is None:
                continue
            record = draft.record
            if seq is not None and seq != record["first"] + len(record["deltas"]):
                del self._drafts[response_id]  # Deltas expired unread, so no record can be right.
                continue
            record["deltas"] += deltas
            record["offsets"] += [frame["end"]] * len(deltas)
            if (last := deltas[-1][0]) in ("ended", "paused"):
                record["final"] = last == "ended"
                closed[response_id] = self._drafts.pop(response_id)
                if draft.is_archived:
                    records.append(record)
        return records


def _blank(response_id: str, first: int) -> Record:
    return Record(
        id=response_id,
        first=first,
        final=False,
        deltas=[],
        offsets=[],
        prompting=None,
        generations=[],
        takeovers=[],
    )


def _draft(response_id: str, first: int, request: Json, began: Mark) -> Draft:
    record = _blank(response_id, first)
    record["generations"] = [
        Generation(ids=[], texts=[], reason=None, stop_token=None)
        for _ in range(request["chat"]["choices"])
    ]
    return Draft(record, request["turn"], began, request["archive"])


def _add_entry(entry: Any, at: int, drafts: dict[str, Draft]) -> None:
    if type(entry) is not dict:
        response_id, turn, choice, _, ids, texts, _ = entry
        if (draft := drafts.get(response_id)) and draft.turn == turn:
            generation = draft.record["generations"][choice]
            generation["ids"] += ids
            generation["texts"] += texts
        return
    about = entry.get("request", entry)
    if (draft := drafts.get(about["id"])) is None or about.get("turn", draft.turn) != draft.turn:
        return
    match entry["type"]:
        case "opened":
            draft.record["prompting"] = entry.get("prompting")
        case "stopped":
            generation = draft.record["generations"][entry["choice"]]
            generation["reason"], generation["stop_token"] = (
                entry["reason"],
                entry.get("stop_token"),
            )
        case "resumed" if entry["opened"]:
            draft.record["takeovers"].append(at)
