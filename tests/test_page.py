"""The chat page, in Chromium, against real servers."""

import math
import re
import shutil

import pytest
from checkpoints import POISON
from serving import Server, wait_until

pytestmark = pytest.mark.heavy
playwright = pytest.importorskip("playwright.sync_api", reason="the Python package playwright is not installed")
expect = playwright.expect
expect.set_options(timeout=60_000)  # only there to end a test that has hung

CHAT = "**/v1/chat/completions"
COPY = "element => (getSelection().selectAllChildren(element), getSelection().toString())"


@pytest.fixture(scope="module")
def browser():
    path = shutil.which("chromium") or shutil.which("chromium-browser")
    if not path:
        pytest.skip("Chromium is not installed")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=path)


@pytest.fixture
def page(browser, mimic):
    """The mimic's page. An exception in its script, or a breach of its own policy, fails the test."""
    page, faults = browser.new_page(), []
    page.on("pageerror", lambda error: faults.append(error))
    page.on("console", lambda line: "Content Security Policy" in line.text and faults.append(line.text))
    page.goto(mimic.url)
    expect(page.locator("#model")).to_have_text("mimic")
    yield page
    page.close()
    assert not faults


def dictate(page, mimic, reply, **fields):
    """Swaps the messages of the page's requests for those that draw `reply`. Gives a list of what the page sent."""
    sent = []

    def swap(route):
        sent.append(body := route.request.post_data_json)
        route.continue_(post_data=body | fields | {"messages": mimic.dictate(reply, **body)})

    page.unroute(CHAT)
    page.route(CHAT, swap)
    return sent


def send(page, text):
    page.get_by_label("Message").fill(text)
    page.keyboard.press("Enter")


def ask(page, text):
    send(page, text)
    expect(page.locator("#send")).to_have_text("Send")


def user(text):
    return {"role": "user", "content": text}


def test_thinking_is_folded_counted_and_remembered(page, mimic):
    thought, answer = "Two plus two\nis 🦩", "Four.\n\n  Indented"
    reply = f"<think>\n{thought}</think>\n\n{answer}"
    sent = dictate(page, mimic, reply)
    ask(page, "first")
    assert page.locator(".answer").evaluate(COPY) == answer
    expect(page.locator(".thought")).to_be_hidden()
    page.locator("summary").press("Enter")
    assert page.locator(".thought").evaluate(COPY) == thought
    reasoning = len(mimic.encode(f"<think>\n{thought}</think>"))
    rest = len(mimic.encode(reply)) + 1 - reasoning  # with the EOS
    expect(page.locator(".counts")).to_contain_text(f"{reasoning} reasoning · {rest} answer tokens")

    ask(page, "second")
    remembered = {"role": "assistant", "content": answer, "reasoning_content": thought}
    assert sent[1]["messages"] == [user("first"), remembered, user("second")]


def test_settings_are_sent_only_when_given(page, mimic):
    sent = dictate(page, mimic, "Four")
    ask(page, "first")
    assert set(sent[0]) == {"messages", "reasoning", "stream", "stream_options"}
    assert sent[0]["reasoning"] == {"enabled": True}

    page.get_by_role("button", name="New chat").click()
    page.get_by_role("button", name="Settings").click()
    given = {"temperature": 0, "top_p": 0.9, "top_k": 20, "min_p": 0.05, "presence_penalty": -0.5}
    given |= {"repetition_penalty": 1.01, "max_tokens": 1, "seed": 7}
    for name, value in given.items():
        page.get_by_label(name.replace("_", " ")).fill(str(value))
    page.get_by_label("System prompt").fill("Be brief.")
    page.get_by_role("switch", name="Thinking").uncheck()
    ask(page, "second")
    messages = [{"role": "system", "content": "Be brief."}, user("second")]
    assert sent[1] == sent[0] | given | {"messages": messages, "reasoning": {"enabled": False}}
    expect(page.locator(".counts")).to_have_text(re.compile("^0 reasoning · 1 answer.*cut off at the token limit$"))

    page.get_by_label("Temperature").fill("3")
    page.get_by_role("button", name="Settings").click()
    ask(page, "third")
    expect(page.get_by_label("Temperature")).to_be_focused()
    expect(page.get_by_label("Message")).to_have_value("third")
    assert len(sent) == 2


@pytest.mark.parametrize("coloured", [False, True])
def test_text_is_never_html(page, mimic, coloured):
    markup = "<img src=x><b>bold</b> &amp; </div><script>document.title = 1</script>"
    dictate(page, mimic, f"<think>{markup}</think>{markup}")
    page.get_by_label("Probabilities").set_checked(coloured)
    ask(page, markup)
    for part in (".question", ".thought", ".answer"):
        assert page.locator(part).text_content() == markup
    assert page.locator("main :is(img, b, script)").count() == 0
    with pytest.raises(playwright.Error, match="TrustedHTML"):
        page.evaluate("document.body.innerHTML = 'text'")


def test_counts_grow_until_stop_ends_the_request(page, mimic):
    def left():
        return mimic.log.count("the client left")

    before = left()
    sent = dictate(page, mimic, "a line\n" * 40, ignore_eos=True)
    send(page, "first")
    counts = page.locator(".counts")
    expect(counts).to_have_text(re.compile(r"\d{3,} answer tokens · [\d.]+ tok/s$"))
    expect(counts).not_to_have_text(counts.text_content())
    page.get_by_label("Message").fill("typed meanwhile")
    page.get_by_role("button", name="Stop").press("Enter")
    expect(counts).to_contain_text("stopped")
    expect(counts).to_be_in_viewport()
    wait_until(lambda: left() == before + 1, "the server has stopped too")
    partial = page.locator(".answer").text_content()

    page.get_by_label("Message").press("Enter")
    expect(counts.nth(1)).to_contain_text("tok/s")
    assert [message["content"] for message in sent[1]["messages"]] == ["first", partial, "typed meanwhile"]
    page.get_by_role("button", name="New chat").press("Enter")
    wait_until(lambda: left() == before + 2, "a new chat has stopped the server")
    sent = dictate(page, mimic, "Four")
    ask(page, "afresh")
    assert sent[0]["messages"] == [user("afresh")]
    expect(page.locator(".answer")).to_have_text(["Four"])


def test_a_long_line_is_laid_out_in_pieces_and_copied_whole(page, mimic):
    dictate(page, mimic, "x", allowed_token_ids=[ord("x")], max_tokens=2100)
    ask(page, "first")
    assert page.locator(".answer > div").count() == 3
    assert page.locator(".answer").evaluate(COPY) == "x" * 2100


def test_tokens_may_hold_parts_of_characters(page, mimic):
    dictate(page, mimic, "<think>Two</think>🦩\n plus")
    page.get_by_label("Probabilities").check()
    ask(page, "first")
    assert page.locator(".thought .token").all_text_contents() == ["", "Two", ""]
    assert page.locator(".answer .token").all_text_contents() == ["", "🦩", "\n", " plus", ""]
    page.locator("summary").press("Tab")
    for spelling in [r"\xf0\x9f\xa6", r"\xa9", "↵", "␣plus", "<|im_end|>"]:
        expect(page.locator(".chosen td").first).to_have_text(spelling)
        page.keyboard.press("ArrowRight")
    page.keyboard.press("Escape")
    expect(page.get_by_role("tooltip")).to_be_hidden()


def test_colours_and_alternatives_are_the_servers_probabilities(page, babbler):
    page.goto(babbler.url)
    page.get_by_role("button", name="Settings").click()
    page.get_by_label("Seed").fill("1")
    page.get_by_label("Max tokens").fill("4")
    page.get_by_label("Probabilities").check()
    with page.expect_request(CHAT) as request:
        ask(page, "first")
    whole = babbler.post("/v1/chat/completions", **request.value.post_data_json | {"stream": False})
    tokens = page.locator(".token").all()
    for token, score in zip(tokens, whole["choices"][0]["logprobs"]["content"], strict=True):
        colour = token.evaluate("token => getComputedStyle(token).backgroundColor")
        assert float(colour.split()[-1][:-1]) == pytest.approx(0.6 * (1 - math.exp(score["logprob"])), abs=0.01)
        token.hover()
        shown = page.locator("#alternatives td + td").all_text_contents()
        assert shown[:5] == [f"{math.exp(other['logprob']):.2%}" for other in score["top_logprobs"]]
        expect(page.locator(".chosen td + td")).to_have_text(f"{math.exp(score['logprob']):.2%}")


FAILURES = {
    "top_k must be": lambda route: route.continue_(post_data=route.request.post_data_json | {"top_k": "x"}),
    "cannot be reached": lambda route: route.abort(),
    "status 502": lambda route: route.fulfill(status=502, body="<h1>Bad Gateway</h1>"),
    "connection was lost": lambda route: route.fulfill(body=': keep-alive\n\ndata: {"choi'),
}


def test_errors_lose_nothing(page, mimic):
    for message, fail in FAILURES.items():
        page.route(CHAT, fail)
        ask(page, "two\nlines")
        expect(page.get_by_role("alert")).to_contain_text(message)
        expect(page.get_by_label("Message")).to_have_value("two\nlines")
        expect(page.locator("article")).to_have_count(0)

    held = []  # so that more is typed before this reply breaks down, after its first token
    page.route(CHAT, lambda route: held.append(route))
    send(page, "first")
    page.keyboard.type("more")
    wait_until(lambda: page.title() and held, "the request is sent")
    held[0].continue_(post_data=held[0].request.post_data_json | {"allowed_token_ids": [POISON]})
    expect(page.locator(".counts")).to_have_text("0 reasoning · 1 answer tokens · failed")
    expect(page.get_by_role("alert")).to_contain_text("NaN")
    expect(page.get_by_label("Message")).to_have_value("first\n\nmore")

    sent = dictate(page, mimic, "Four")
    ask(page, "again")
    assert sent[0]["messages"] == [user("again")]
    expect(page.locator(".answer")).to_have_text(["Four"])
    expect(page.locator("#error")).to_be_hidden()


def test_a_key_is_asked_for_when_the_server_wants_one(page, mimic, models):
    expect(page.get_by_label("API key")).to_be_hidden()
    with Server(models / "mimic", "--api-key", "sesame", "--served-model-name", "locked") as server:
        page.goto(server.url)
        expect(page.get_by_role("alert")).to_contain_text("API key")
        page.keyboard.type("sesame\n")
        expect(page.locator("#model")).to_have_text("locked")
        dictate(page, mimic, "Four")
        ask(page, "first")
        expect(page.locator(".answer")).to_have_text("Four")


def test_it_asks_for_nothing_outside_its_prefix(page, mimic):
    prefix, asked = mimic.url + "/behind/a/proxy/", []

    def proxy(route):
        asked.append(route.request.url.removeprefix(prefix))
        status, headers, body = mimic.request("/" + asked[-1], route.request.post_data_buffer)
        route.fulfill(status=status, content_type=headers["Content-Type"], body=body)

    page.route("**", proxy)
    page.goto(prefix)
    ask(page, "~" * 600)
    expect(page.locator(".answer")).to_contain_text("~~~")
    assert asked == ["", "v1/models", "v1/chat/completions"]


def test_it_fits_a_phone(page, mimic):
    page.set_viewport_size({"width": 320, "height": 568})
    dictate(page, mimic, "x" * 200)
    page.get_by_role("button", name="Settings").click()
    page.get_by_label("Probabilities").check()
    ask(page, "y" * 200)
    assert page.evaluate("[...document.querySelectorAll('html, main')].every(e => e.scrollWidth <= 320)")
    page.locator(".token").nth(199).hover()
    page.locator("main").dispatch_event("scroll")  # as may come late, after the pointer has arrived
    for part in ("#send", "#new", "#alternatives"):
        expect(page.locator(part)).to_be_in_viewport(ratio=1)
