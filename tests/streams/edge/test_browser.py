from tests.streams.console.conftest import browser  # noqa: F401
from tests.streams.edge.wire import client_of, create, replay
from tests.support.service import service

FOLLOW = """(url) => new Promise((resolve) => {
    const source = new EventSource(url), texts = [];
    source.addEventListener("response.output_text.delta", (e) => texts.push(JSON.parse(e.data)));
    source.onerror = () => source.readyState === EventSource.CLOSED && resolve(texts);
})"""


def test_event_source_on_another_origin_follows_by_ticket_and_stops(browser, server, embedded):  # noqa: F811
    with (
        service(embedded, edge={"api_keys": "key"}, api_key="key") as keyed,
        client_of(keyed, "key") as http,
        browser.new_page() as page,
    ):
        response_id = create(http, "Hello there")["id"]
        ticket = http.post("/v1/tickets", json={"response_id": response_id}).json()["ticket"]
        page.goto(f"{server.url}/health")
        url = f"{keyed.url}/v1/responses/{response_id}?stream=true&ticket={ticket}"
        texts = [e for e in replay(http, response_id) if e["type"] == "response.output_text.delta"]
        assert page.evaluate(FOLLOW, url) == texts != []
