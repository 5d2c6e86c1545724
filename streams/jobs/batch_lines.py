"""A planned line as a request, and its finished job as a row: the edge's own code does both."""

from tokentape.schemas.base import Failure, Json, Refusal
from tokentape.schemas.files import Row
from tokentape.schemas.ids import Place, response_id
from tokentape.schemas.jobs import Batch, Endpoint
from tokentape.schemas.requests import BatchLine, Submit
from tokentape.streams.edge.bodies import check_depth
from tokentape.streams.edge.errors import failure_of
from tokentape.streams.edge.render import reply
from tokentape.streams.edge.translate import Draft, translate
from tokentape.streams.edge.translate.answers import refuse_answers
from tokentape.streams.jobs.hosting import host
from tokentape.streams.jobs.job import Job
from tokentape.streams.jobs.plan import Planned
from tokentape.streams.jobs.rows import failure_row, reply_row
from tokentape.streams.log.base import MAX_VALUE_BYTES

MAX_SUBMIT_BYTES = MAX_VALUE_BYTES - (1 << 20)
CANCELLED = Failure(status=409, code="cancelled", message="The response was cancelled.")


def draft_of(endpoint: Endpoint, body: Json) -> Draft:
    """Raises `Refusal`."""
    check_depth(body)
    if endpoint == "/v1/chat/completions":
        return translate("chat", body)
    refuse_answers(body)
    for name in ("previous_response_id", "conversation"):
        if body.get(name):
            message = f"A batch line takes no {name}: put the earlier items in `input`."
            raise Refusal(message, param=name)
    return translate("responses", body)


def submit_of(batch: Batch, place: Place, planned: Planned) -> Submit:
    """Raises `Refusal`. Whether it does depends on the plan alone, so all owners agree."""
    line, body, offers = planned
    draft = draft_of(batch.endpoint, body)
    echo = {"reasoning_field": batch.reasoning_field} if draft.api == "chat" else {}
    submit = draft.submit(
        id=response_id(place, (batch.id, str(line.number))),
        tenant=batch.tenant,
        model=body["model"],
        batch=batch.id,
        line=line,
        background=True,
        echo=draft.echo | echo,
        **{"archive": True} if batch.audit_unstored else {},
    )
    if draft.mcp:
        submit = host(body, submit, offers.get)
    if len(submit.model_dump_json().encode()) > MAX_SUBMIT_BYTES:
        message = f"As a request it is over {MAX_SUBMIT_BYTES >> 20} MiB."
        raise Refusal(message, status=413, code="request_too_large")
    return submit


def row_of(batch: str, line: BatchLine, job: Job) -> Row:
    """Of a job that has ended."""
    assert job.ending
    if failure := job.ending.get("error"):
        return failed_row(batch, line, job, Failure.model_validate(failure))
    if job.ending["status"] == "cancelled":
        return failed_row(batch, line, job, CANCELLED)
    try:
        body = reply(job.deltas)
    except Exception as error:  # One response must not stop its partition.
        return failed_row(batch, line, job, failure_of(error))
    return reply_row(batch, line, job.id, body, job.ending["usage"])


def failed_row(batch: str, line: BatchLine, job: Job, failure: Failure) -> Row:
    return failure_row(
        batch,
        line.number,
        line.custom_id,
        failure,
        response_id=job.id,
        usage=job.ending and job.ending["usage"],
        side_effects=job.has_side_effects,
    )
