"""Records made by the processor's own code, and an archive with a sealer on a real log."""

import secrets
from contextlib import asynccontextmanager

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from tests.support.scripted import MODEL, token_id, tokenize
from tests.support.spine import running, tool
from tokentape.parsers import PARSER_VERSION, load_format
from tokentape.schemas.audit import CallQuery
from tokentape.schemas.chat import Chat, Message, ModelCard, Prompting, Sampling
from tokentape.schemas.codec import encode
from tokentape.schemas.ids import Place, model_key, place_of, response_id
from tokentape.schemas.records import Generation, Record, split
from tokentape.schemas.requests import Note, Submit
from tokentape.schemas.tokens import Opened, Stopped
from tokentape.streams.audit.archive import Archive
from tokentape.streams.audit.export import export, wait_for_seals
from tokentape.streams.audit.keys import name_of
from tokentape.streams.audit.ledger import sealer_spec
from tokentape.streams.audit.verify import Verifier
from tokentape.streams.catalog import register
from tokentape.streams.processor.response import Response

TOOLS = [tool("refund", order="integer"), tool("lookup", query="string"), tool("anything")]
CARD = ModelCard(name=MODEL, engine="scripted", template_digest="none", context_length=1 << 20)
KEY = Ed25519PrivateKey.generate()
KEYS = {name_of(KEY.public_key()): KEY.public_key()}
QWEN3 = load_format("qwen3").to_data()
START = 1_800_000_000_000


def record(
    output,
    *,
    reason="stop",
    partition=0,
    messages=None,
    stop=(),
    first=0,
    format=QWEN3,
    response_format=None,
    **fields,
):
    """The record of a turn in which the model wrote `output`."""
    chat = Chat(
        messages=messages or [Message(role="user", content="Please help.")],
        sampling=Sampling(seed=0, stop=list(stop)),
        tools=TOOLS,
        response_format=response_format,
    )
    defaults = {
        "id": response_id(Place(model_key(MODEL), partition)),
        "at": START,
        "tenant": "acme",
        "salt": secrets.token_hex(16),
    }
    request = Submit(model=MODEL, api="chat", chat=chat, **defaults | fields)
    prompting = Prompting(
        model=CARD,
        prompt="<|im_start|>assistant\n",
        prompt_ids=[1, 2, 3],
        sampling=chat.sampling,
        format=format,
        parser_version=PARSER_VERSION,
    )
    texts, response = tokenize(output), Response()
    opened = Opened(request=request, prompt_tokens=3, prompting=prompting)
    stopped = Stopped(id=request.id, turn=request.turn, choice=0, reason=reason, tokens=len(texts))
    deltas = response.open(opened, request.to_json(), 0, request.at)
    for position, text in enumerate(texts):
        deltas += response.extend(0, position, [text], None, request.at)
    deltas += response.stop(stopped, request.at)
    ids = [*map(token_id, texts)]
    return Record(
        id=request.id,
        first=first,
        final=deltas[-1][0] == "ended",
        deltas=deltas,
        offsets=[request.at - START + 1] * len(deltas),
        prompting=prompting.to_json(),
        generations=[Generation(ids=ids, texts=texts, reason=reason, stop_token=0)],
        takeovers=[],
    )


def call_ids(record):
    return [value["id"] for kind, _, _, value in record["deltas"] if kind == "call_start"]


def notes(turn, *steps):
    """The records of the notes that follow a turn, about its first call."""
    first, [call_id, *_] = turn["first"] + len(turn["deltas"]), call_ids(turn)
    blank = {"final": False, "prompting": None, "generations": [], "takeovers": []}
    return [
        Record(
            id=turn["id"],
            first=first + number,
            deltas=[
                (
                    "note",
                    0,
                    0,
                    Note(id=turn["id"], number=number, call_id=call_id, **step).to_json(),
                )
            ],
            offsets=[turn["offsets"][-1] + number + 1],
            **blank,
        )
        for number, step in enumerate(steps)
    ]


def faults(lines, keys=KEYS, extends=None):
    return list(Verifier(keys, extends).faults(lines))


class Audit:
    def __init__(self, log, data, topics):
        self.log, self.data, self.topics = log, data, topics

    @classmethod
    async def on(cls, log, data, partitions=2):
        return cls(log, data, await register(log, MODEL, partitions))

    def sealer(self):
        return running(self.log.run(sealer_spec(self.log, self.topics)))

    @asynccontextmanager
    async def archive(self, *, caught_up=True):
        archive = Archive(self.log, self.data)
        async with running(archive.run()):
            if caught_up:
                await archive.catch_up()
            yield archive

    async def publish(self, *records):
        sends = [
            await self.log.send(
                self.topics.records, place_of(record["id"]).partition, piece, key.encode()
            )
            for record in records
            for key, piece in split(record, encode(record))
        ]
        for send in sends:
            await send

    async def standing(self, partition=0):
        """What compaction would leave of the `records` topic."""
        topic = self.topics.records
        batches = self.log.read(topic, partition, *await self.log.bounds(topic, partition))
        latest = {entry.key: entry.value async for batch in batches for entry in batch}
        return {key: value for key, value in latest.items() if value is not None}


async def search(archive, tenant="acme", **filters):
    await archive.catch_up()
    return archive.index.calls.search(tenant, CallQuery(**filters))[0]


async def exported(archive, tenant="acme"):
    """An export's lines, once every record is sealed."""
    await wait_for_seals(archive, tenant)
    while archive.index.unsealed(tenant):  # On Kafka the sealer takes a while to join its group.
        await wait_for_seals(archive, tenant)
    return b"".join([chunk async for chunk in export(archive, tenant, KEY)]).splitlines(True)
