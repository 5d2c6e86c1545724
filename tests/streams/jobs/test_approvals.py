"""OpenAI's approval loop, as its SDKs run it."""

from concurrent.futures import ThreadPoolExecutor

import agents
import httpx
import openai
import pytest
from openai.types.responses import Response

from tests.streams.jobs.support import calls_of, decide, ended, mcp, parked
from tests.support.scripted import MODEL, call, say, think

pytestmark = pytest.mark.usefixtures("shop")

TOOLS = [mcp(require_approval={"never": {"read_only": True}})]


def send(client, streams=False, **fields):
    if not streams:
        return client.responses.create(model=MODEL, tools=TOOLS, **fields)
    with client.responses.stream(model=MODEL, tools=TOOLS, **fields) as stream:
        events = list(stream)
        response = stream.get_final_response()
    numbers = [event.sequence_number for event in events]
    assert numbers == sorted(numbers)
    done = {e.output_index: e.item.id for e in events if e.type == "response.output_item.done"}
    assert done == {index: item.id for index, item in enumerate(response.output)}
    return response


def questions(response):
    return [item for item in response.output if item.type == "mcp_approval_request"]


def answer(question, approve=True, **fields):
    named = {"type": "mcp_approval_response", "approval_request_id": question.id}
    return {**named, "approve": approve, **fields}


def kinds(response):
    return [item.type for item in response.output]


@pytest.mark.parametrize("streams", [False, True])
def test_each_reply_holds_what_happened_since_the_last(client, server, shop, streams):
    order = 400 + 10 * streams
    both = call("refund", order=order + 1) + "\n" + call("refund", order=order + 2)
    opening = think("Hm.") + call("refund", order=order) + "\n" + call("look_up", order=order)
    first = send(client, streams, input=say(opening, both, "Done."))
    assert (first.status, kinds(first)) == (
        "completed",
        ["reasoning", "mcp_call", "mcp_approval_request"],
    )
    assert [entry["tool"] for entry in shop.ledger(order)] == ["look_up"]

    second = send(client, streams, previous_response_id=first.id, input=[answer(*questions(first))])
    assert kinds(second) == ["mcp_call", "mcp_approval_request", "mcp_approval_request"]
    assert second.output[0].output == f"refunded {order}"
    assert second.output[0].approval_request_id == questions(first)[0].id

    refused, allowed = questions(second)
    answers = [answer(refused, False, reason="Too much."), answer(allowed)]
    third = send(client, streams, previous_response_id=second.id, input=answers)
    assert (kinds(third), third.output_text) == (["mcp_call", "mcp_call", "message"], "Done.")
    assert third.output[0].error.content == "The call was denied. Too much."
    assert [len(shop.ledger(order + n)) for n in range(3)] == [2, 0, 1]

    whole, legs = client.responses.retrieve(third.id), (first, second, third)
    assert sorted(item.id for leg in legs for item in leg.output) == sorted(
        item.id for item in whole.output
    )
    assert sum(leg.usage.total_tokens for leg in legs) == whole.usage.total_tokens
    Response.model_validate(second.to_dict())
    after = send(client, previous_response_id=third.id, input=say("You are welcome."))
    assert after.output_text == "You are welcome."


def test_an_answer_that_is_sent_again_gets_the_same_reply_and_runs_nothing(client, shop):
    first = send(client, input=say(call("refund", order=420), "Done."))
    [question] = questions(first)
    with ThreadPoolExecutor(4) as pool:
        replies = list(pool.map(lambda _: send(client, input=[answer(question)]), range(4)))
    replies.append(send(client, input=[answer(question)]))
    assert replies == replies[:1] * 5
    assert replies[0].output_text == "Done."
    with pytest.raises(openai.ConflictError, match="approved already"):
        send(client, input=[answer(question, False)])
    assert len(shop.ledger(420)) == 1


def test_a_leg_that_is_cut_off_resumes_by_its_cursor(client):
    first = send(client, input=say(call("refund", order=421), "One two three four."))
    answers = [answer(*questions(first))]
    with client.responses.create(model=MODEL, input=answers, stream=True) as stream:
        seen = next(event for event in stream if event.type == "response.output_text.delta")
    rest = client.responses.retrieve(first.id, stream=True, starting_after=seen.sequence_number)
    texts = [event.delta for event in rest if event.type == "response.output_text.delta"]
    assert seen.delta + "".join(texts) == "One two three four."


def test_a_client_that_keeps_the_history_itself_can_approve_and_go_on(client, server, shop):
    items = [{"role": "user", "content": say(call("refund", order=422), "Done.")}]
    first = send(client, input=items, store=False)
    items += [*first.output, answer(*questions(first))]
    items += send(client, input=items, store=False).output
    send(client, input=[*items, {"role": "user", "content": "Thanks."}], store=False)
    told = [(message.role, message.content) for message in server.engine.chats[-1].messages[1:]]
    assert told == [
        ("assistant", None),
        ("tool", "refunded 422"),
        ("assistant", "Done."),
        ("user", "Thanks."),
    ]
    assert len(shop.ledger(422)) == 1


@pytest.mark.parametrize("on_socket", [False, True])
async def test_the_agents_sdk_approves_through_its_callback(server, shop, on_socket):
    orders = (430, 431) if on_socket else (432, 433)
    tool = agents.HostedMCPTool(TOOLS[0], on_approval_request=lambda _: {"approve": True})
    task = say(*(call("refund", order=order) for order in orders), "Done.")
    async with openai.AsyncOpenAI(base_url=f"{server.url}/v1", api_key="none") as sdk:
        provider = agents.OpenAIProvider(openai_client=sdk, use_responses_websocket=on_socket)
        result = await agents.Runner.run(
            agents.Agent(name="Clerk", model=provider.get_model(MODEL), tools=[tool]),
            task,
            run_config=agents.RunConfig(tracing_disabled=True),
        )
        await provider.aclose()
    assert result.final_output == "Done."
    assert [len(shop.ledger(order)) for order in orders] == [1, 1]


def test_a_faulty_answer_decides_nothing(client, server, shop):
    first = send(client, input=say(call("refund", order=425) + "\n" + call("refund", order=426)))
    one, other = questions(first)
    both = [answer(one), answer(other)]
    for fields, cause in [
        ({"input": [answer(one)]}, f"have no answer: {other.id}"),
        ({"input": [*both, answer(one, False)]}, "two answers"),
        ({"input": [answer(one), answer(other, "no")]}, "approve: "),
        ({"input": [*both, answer(one, approval_request_id="mcpr_1")]}, "no approval request"),
        ({"input": [*both, {"role": "user", "content": "And hurry."}]}, "by themselves"),
        ({"input": both, "previous_response_id": "resp_other"}, f"It is {first.id}"),
        ({"input": "Never mind.", "previous_response_id": first.id}, "answer that first"),
    ]:
        with pytest.raises(openai.APIStatusError, match=cause):
            send(client, **fields)
    counted = httpx.post(f"{server.url}/v1/responses/input_tokens", json={"input": both})
    assert "cannot be counted" in counted.text

    waiting = parked(server.url, 2, response=first.id)
    assert decide(server.url, {"id": other.call_id}, "deny").status_code == 200
    with pytest.raises(openai.ConflictError, match="denied already"):
        send(client, input=both)
    assert client.responses.cancel(first.id).status == "cancelled"
    with pytest.raises(openai.ConflictError, match="ended cancelled"):
        send(client, input=[answer(one), answer(other, False)])
    assert not {each["id"] for each in waiting} & {entry["key"] for entry in shop.ledger()}


def test_a_background_response_takes_answers_and_stays_whole(client, server):
    started = send(client, input=say(call("refund", order=427), "Done."), background=True)
    parked(server.url, response=started.id)
    [question] = questions(client.responses.retrieve(started.id))
    assert send(client, input=[answer(question)]).id == started.id
    assert calls_of(ended(client, started))[0].output == "refunded 427"


def test_a_call_that_is_never_put_to_anyone_shows_where_it_was_written(client):
    response = send(client, True, input=say(call("refund", order="many"), "Sorry."))
    assert kinds(response) == ["mcp_call", "message"]
    assert response.output[0].status == "failed"
