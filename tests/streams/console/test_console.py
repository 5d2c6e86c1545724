"""Each view in Chromium, against a running service."""

import shutil

import httpx
import openai
import pytest
from playwright.sync_api import expect

from tests.streams.audit.support import TOOLS
from tests.streams.jobs.support import finished, line, mcp, open_shop, start_batch
from tests.support.scripted import FAIL, MODEL, STALL, call, say, think
from tests.support.service import Cluster, get_json, service, wait_until
from tokentape.schemas.settings import LogSettings

HTML = "<img src=x onerror=alert(1)><script>alert(2)</script><b>bold</b>"
REFUND = think("The claim is fair.") + "On it.\n" + call("refund", order=881)
GUARDED = [mcp(require_approval="always")]

embedded_only = pytest.mark.parametrize("log_settings", ["embedded"], indirect=True)


@pytest.fixture
def served(log_settings):
    with service(log_settings) as running:
        yield running


def client_of(served, key="none"):
    return openai.OpenAI(base_url=f"{served.url}/v1", api_key=key, max_retries=0)


def chat(served, output, *more, key="none", **options):
    messages = [{"role": "user", "content": say(output, "Done.")}, *more]
    return client_of(served, key).chat.completions.create(
        model=MODEL, messages=messages, tools=TOOLS, **options
    )


def visit(page, served, view=""):
    page.goto(f"{served.url}/console#/{view}")
    expect(page.get_by_role("status").first).to_have_text("Connected")


def button(scope, name):
    return scope.get_by_role("button", name=name, exact=True)


def assert_no_markup(page):
    expect(page.locator("main")).to_contain_text("<b>bold</b>")
    assert page.locator("main :is(img, script, b)").count() == 0


def test_a_prompt_streams_through_a_reload_and_is_then_inspected(page, served):
    visit(page, served)
    expect(page.get_by_text("Nothing is streaming")).to_be_visible()
    output = think("Checking.") + f"Before {STALL}and after.\n" + call("refund_order", order_id=881)
    page.get_by_label("Prompt").fill(say(output))
    button(page, "Run").click()
    card = page.locator(".card")
    expect(card.locator(".content p")).to_have_text("Before")

    page.reload()
    expect(card.locator(".content p")).to_have_text("Before")
    expect(card.locator("header .pill")).to_have_text("streaming")
    served.release()
    expect(card.locator("header .pill")).to_have_text("completed")
    expect(card.locator(".reasoning p")).to_have_text("Checking.")
    expect(card.locator(".content p")).to_have_text("Before and after.")
    expect(card.locator(".call .json")).to_have_text('{"order_id": 881}')

    card.get_by_role("link", name="Inspect tokens").click()
    expect(page.locator(".tape .reasoning")).to_have_text(["Check", "ing", "."])
    expect(page.locator(".part.call")).to_contain_text("'reason' is a required property")


@embedded_only
def test_the_feed_picks_up_responses_of_other_clients_midway(page, served):
    client = client_of(served)
    early = client.responses.create(model=MODEL, input=say(f"One {STALL}two"), background=True)
    visit(page, served)
    chat(served, f"Half{FAIL}", stream=True).close()
    expect(page.locator(".card").get_by_role("alert")).to_have_text("The script failed.")
    served.release()
    card = page.locator(".card", has_text=early.id[-8:])
    expect(card.locator(".content p")).to_have_text("One two")
    expect(page.locator("tbody tr")).to_have_count(2)


@embedded_only
def test_a_stream_can_be_opened_and_cancelled(page, served):
    started = client_of(served).responses.create(
        model=MODEL, input=say(f"So{STALL}"), background=True
    )
    visit(page, served)
    page.get_by_label("Go to a response id").fill(started.id)
    page.keyboard.press("Enter")
    expect(page.locator(".card .content p")).to_have_text("So")
    page.reload()
    button(page, "Cancel").click()
    expect(page.locator(".title .pill")).to_have_text("cancelled")
    expect(page.locator(".tape")).to_have_text("So")


def test_the_page_outlives_its_server(page, tmp_path):
    with Cluster(
        LogSettings(data=tmp_path / "data"), tmp_path, env={"SCRIPTED_STEP_SECONDS": "0.02"}
    ) as cluster:
        server = cluster.start("serve")
        cluster.wait_until_serving(server)
        visit(page, server)
        text = " ".join(map(str, range(150)))
        page.get_by_label("Prompt").fill(say(text))
        button(page, "Run").click()
        expect(page.locator(".card .content")).to_contain_text("1 2 3")
        server.kill()
        expect(page.get_by_role("status")).to_have_text("Reconnecting")
        expect(page.get_by_role("alert")).to_have_text("The server cannot be reached.")
        expect(page.locator(".card header .pill")).to_have_text("streaming")
        server.start()
        expect(page.locator(".card .content p")).to_have_text(text)
        expect(page.get_by_role("alert")).to_have_count(0)


def test_calls_are_filtered_before_and_after_the_index_is_deleted(page, log_settings):
    with service(log_settings) as served:
        visit(page, served, "calls")
        expect(page.get_by_text("No tool calls yet")).to_be_visible()
        asked = chat(served, REFUND).choices[0].message
        chat(
            served,
            REFUND,
            asked,
            {"role": "tool", "tool_call_id": asked.tool_calls[0].id, "content": "paid"},
        )
        chat(served, call("refund", order="soon"))
        chat(served, "\n".join(call("lookup", query=f"red shoes {n}") for n in range(55)))
    shutil.rmtree(log_settings.data / "index")

    with service(log_settings) as served:
        visit(page, served, "calls")
        rows = page.locator("tbody tr")
        expect(rows).to_have_count(50)
        button(page, "Load more").click()
        expect(rows).to_have_count(57)

        def search(label, value, expected):
            button(page, "Clear").click()
            expect(rows).to_have_count(50)
            control = page.locator(".field", has=page.get_by_text(label, exact=True)).locator(
                "input, select"
            )
            (control.select_option if label in ("Outcome", "Anomaly") else control.fill)(value)
            button(page, "Search").click()
            expect(rows).to_contain_text(expected)
            expect(rows).to_have_count(len(expected))

        search("Tool", "refund", ["soon", "881"])
        search("Arguments", "query=red shoes 7", ["red shoes 7"])
        search("Anomaly", "any", ["breaks schema"])
        search("Before", "2020-01-01T00:00", [])
        search("Batch", "batch_none", [])
        expect(page.get_by_text("No calls match")).to_be_visible()
        search("Outcome", "returned", ["paid"])
        page.reload()
        expect(page.get_by_label("Outcome")).to_have_value("returned")
        rows.get_by_text("paid").click()
        expect(page.locator(".part.call")).to_contain_text("paid")


@embedded_only
def test_the_slider_replays_a_response_token_by_token(page, served):
    asked = chat(served, REFUND, n=2, seed=2**62 + 1)
    visit(page, served, f"responses/{asked.id}")
    slider, message = page.get_by_label("Tokens replayed"), page.locator(".message")
    expect(message.locator(".part")).to_have_count(3)
    expect(page.locator(".sheet")).to_contain_text(f"seed {2**62 + 1}")
    texts = page.locator(".tape span").all_text_contents()
    assert "".join(texts).replace("↵", "\n") == REFUND

    slider.fill(str(texts.index(" claim") + 1))
    expect(message.locator(".part p")).to_have_text(["The claim"])
    expect(page.locator(".tape .latest")).to_have_text(" claim")
    page.keyboard.press("ArrowRight")
    expect(message.locator(".part p")).to_have_text(["The claim is"])
    page.locator(".tape span", has_text="881").click()
    expect(message.locator(".json")).to_contain_text('{"order":')
    expect(message.locator(".pill")).to_have_text("streaming")
    button(page, "Replay").click()
    expect(message.locator(".pill")).to_have_text("unanswered")
    expect(page.locator(".tape .ahead")).to_have_count(0)

    button(page, "Choice 1").click()
    expect(message).to_contain_text(asked.choices[1].message.tool_calls[0].id)

    button(page, "Erase…").click()
    button(page, "Erase for good").click()
    expect(page.get_by_text("This response was erased")).to_be_visible()
    page.reload()
    expect(page.get_by_text("This response was erased")).to_be_visible()
    visit(page, served, "responses/resp_unknown")
    expect(page.get_by_text("No such response")).to_be_visible()


@embedded_only
def test_html_in_output_stays_text_in_every_view(page, served, tmp_path):
    page.on("dialog", lambda dialog: pytest.fail(f"a script ran: {dialog.message}"))
    visit(page, served)
    page.get_by_label("Prompt").fill(
        say(think(HTML) + f"{HTML}\u202e" + call(HTML[-11:], query=HTML))
    )
    button(page, "Run").click()
    expect(page.locator(".card .content p")).to_have_text(f"{HTML}\\u202e")
    assert_no_markup(page)
    # The content shows while the call after it still streams, and the table is read only once.
    wait_until(lambda: get_json(f"{served.url}/v1/audit/calls")["data"])
    visit(page, served, "calls")
    expect(page.locator("tbody")).to_contain_text(HTML)
    assert_no_markup(page)
    page.locator("tbody a").click()
    expect(page.locator(".tape")).to_contain_text(HTML)
    assert_no_markup(page)
    with open_shop(served.url, tmp_path) as shop:
        shop.start()
        hostile = line(HTML, call("refund", order=1, gate=HTML), tools=GUARDED)
        start_batch(client_of(served), [hostile])
        visit(page, served, "batches")
        expect(page.locator(".parked")).to_contain_text(HTML)
        assert_no_markup(page)


def test_parked_calls_are_decided_and_their_batch_finishes(page, served, tmp_path):
    visit(page, served, "batches")
    expect(page.get_by_text("No batches yet")).to_be_visible()
    expect(page.get_by_text("Nothing is waiting")).to_be_visible()
    client = client_of(served)
    with open_shop(served.url, tmp_path) as shop:
        shop.start()
        lines = [
            line("plain", "Hello."),
            line("fair", call("refund", order=1), "Done.", tools=GUARDED),
            line("fraud", call("refund", order=2), "Done.", tools=GUARDED),
            line("lost", call("crash", order=3), "Done.", tools=[mcp()]),
        ]
        batch = start_batch(client, lines)
        cards = page.locator(".parked article")
        expect(cards).to_have_count(3)
        expect(page.get_by_role("progressbar")).to_have_attribute("aria-valuenow", "1")

        fraud, lost = cards.filter(has_text="fraud"), cards.filter(has_text="lost")
        fraud.get_by_role("textbox").fill("Paid twice already.")
        button(cards.filter(has_text="fair"), "Approve").click()
        expect(cards).to_have_count(2)
        button(fraud, "Deny").click()
        lost.get_by_role("textbox").fill("It went through.")
        button(lost, "It succeeded").click()
        expect(page.locator("tbody")).to_contain_text("4 of 4 done")
        assert finished(client, batch).status == "completed"
        assert sorted(entry["order"] for entry in shop.ledger()) == [1, 3]

    page.get_by_role("link", name="Calls", exact=True).click()
    rows = page.locator("tbody tr")
    expect(rows).to_have_count(3)
    expect(rows.filter(has_text="refunded 1")).to_contain_text("approved by console")
    expect(rows.filter(has_text='"order": 2')).to_contain_text("Paid twice already.")
    rows.filter(has_text="It went through.").get_by_role("link").click()
    button(page, "Turn 1").click()
    expect(page.locator(".message")).to_contain_text("Done.")


@embedded_only
def test_a_key_is_asked_for_and_shows_its_tenant_only(page, log_settings):
    with service(log_settings, edge={"api_keys": "a:key-a,b:key-b"}, api_key="key-a") as served:
        chat(served, call("refund", order=1), key="key-a")
        chat(served, call("lookup", query="b"), key="key-b")
        urls = []
        page.on("request", lambda sent: urls.append(sent.url))
        page.on("websocket", lambda socket: urls.append(socket.url))
        page.goto(f"{served.url}/console#/calls")
        page.get_by_label("API key").fill("wrong")
        page.keyboard.press("Enter")
        expect(page.get_by_role("alert")).to_contain_text("did not accept")
        page.get_by_label("API key").fill("key-a")
        page.keyboard.press("Enter")
        expect(page.locator("tbody a")).to_have_text(["refund"])
        expect(page.get_by_role("status")).to_have_text("Connected")
        assert not any("key-a" in url for url in urls)
        button(page, "Forget key").click()
        expect(page.get_by_label("API key")).to_be_visible()


@embedded_only
def test_mistakes_are_explained_and_both_themes_apply(page, served):
    visit(page, served)
    page.get_by_label("Tools").fill("[{")
    button(page, "Run").click()
    expect(page.get_by_role("alert")).to_contain_text("not valid JSON")
    visit(page, served, "calls?arg=881")
    expect(page.get_by_role("alert")).to_contain_text("key=value")

    body, light, dark = page.locator("body"), "rgb(246, 247, 249)", "rgb(13, 15, 20)"
    expect(body).to_have_css("background-color", light)
    page.emulate_media(color_scheme="dark")
    expect(body).to_have_css("background-color", dark)
    page.get_by_label("Switch between light and dark").click()
    page.reload()
    expect(body).to_have_css("background-color", light)
    assert httpx.get(f"{served.url}/console/%2e%2e/routes.py").status_code == 404
