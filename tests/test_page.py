"""The chat page, in Chromium: against real servers, and then its Markdown and its maths alone."""

import json
import math
import random
import re
import shutil

import pytest
from checkpoints import POISON
from paths import ROOT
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
    context, faults = browser.new_context(), []
    context.on("weberror", lambda fault: faults.append(fault.error))
    context.on("console", lambda line: "Content Security Policy" in line.text and faults.append(line.text))
    page = context.new_page()
    page.goto(mimic.url)
    expect(page.locator("#model")).to_have_text("mimic")
    yield page
    context.close()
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


def answer_with(page, mimic, question, reply):
    sent = dictate(page, mimic, reply)
    ask(page, question)
    return sent


def contents(body):
    return [message["content"] for message in body["messages"]]


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def stored(page):
    return page.evaluate("({...localStorage})")


# ---- Asking ----


def test_thinking_is_folded_counted_and_remembered(page, mimic):
    thought, answer = "Two plus two\nis 🦩", "Four.\n\n  Indented"
    reply = f"<think>\n{thought}</think>\n\n{answer}"
    sent = dictate(page, mimic, reply)
    ask(page, "first")
    assert page.locator(".answer").evaluate(COPY).rstrip("\n") == answer
    expect(page.locator(".thought")).to_be_hidden()
    page.locator("summary").press("Enter")
    expect(page.locator(".thought .line")).to_have_count(2)
    assert page.locator(".thought").evaluate(COPY).rstrip("\n") == thought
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
    page.get_by_label("Budget").fill("5")  # of no use without thinking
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
    page.locator("summary").click()
    shown = ".tokens" if coloured else ".prose"
    for part in (".question", f".thought {shown}", f".answer {shown}", "nav a"):
        expect(page.locator(part)).to_have_text(markup)
        expect(page.locator(part)).to_be_visible()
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
    partial = json.loads(*stored(page).values())["turns"][0]["answer"]
    assert partial.startswith("a line\n" * 10)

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
    page.get_by_label("Probabilities").check()
    ask(page, "first")
    assert page.locator(".answer .tokens > div").count() == 3
    assert page.locator(".answer .tokens").evaluate(COPY) == "x" * 2100
    page.get_by_label("Probabilities").uncheck()
    assert page.locator(".answer").inner_text().strip() == "x" * 2100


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
    expect(page.get_by_label("Message")).to_have_value("more")

    sent = dictate(page, mimic, "Four")
    button(page, "Retry").click()
    expect(page.locator(".answer")).to_have_text(["Four"])
    expect(page.locator("#error")).to_be_hidden()
    assert sent[0]["messages"] == [user("first")]

    # An edit that gets no reply leaves the old one, and its own text.
    page.route(CHAT, lambda route: route.abort())
    button(page, "Edit").click()
    page.get_by_label("Question").fill("edited")
    button(page, "Ask again").click()
    expect(page.get_by_role("alert")).to_contain_text("cannot be reached")
    expect(page.get_by_label("Question")).to_have_value("edited")
    page.reload()
    expect(page.locator(".question, .answer")).to_have_text(["first", "Four"])
    expect(page.get_by_label("Message")).to_have_value("more")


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
        page.reload()
        expect(page.locator("#model")).to_have_text("locked")
        assert "sesame" not in str(stored(page))


def test_it_asks_for_nothing_outside_its_prefix(page, mimic):
    prefix, asked = mimic.url + "/behind/a/proxy/", []

    def proxy(route):
        asked.append(route.request.url.removeprefix(prefix))
        status, headers, body = mimic.request("/" + asked[-1], route.request.post_data_buffer)
        route.fulfill(status=status, content_type=headers["Content-Type"], body=body)

    page.route("**", proxy)
    page.goto(prefix)
    ask(page, "z" * 600)
    expect(page.locator(".answer")).to_contain_text("zzz")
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
    for part in ("#send", "#new", "#unfold", "#alternatives"):
        expect(page.locator(part)).to_be_in_viewport(ratio=1)

    # What is too wide scrolls by itself, and the list of chats opens on demand.
    page.get_by_label("Probabilities").uncheck()
    button(page, "New chat").click()
    wide = "w" * 60
    answer_with(page, mimic, "wide", f"```\n{wide}\n```\n$${wide}$$\n\n${wide}$\n\n|{wide}|\n|-|")
    assert page.evaluate("[...document.querySelectorAll('html, main')].every(e => e.scrollWidth <= 320)")
    expect(page.locator("nav")).to_be_hidden()
    button(page, "Chats").click()
    page.get_by_role("link", name="yyy").click()
    expect(page.locator(".question")).to_have_text("y" * 200)
    expect(page.locator("nav")).to_be_hidden()


def test_effort_budget_and_theme_are_controls_that_are_remembered(page, mimic):
    def is_dark():
        return int(re.search(r"\d+", page.evaluate("getComputedStyle(document.body).backgroundColor"))[0]) < 128

    assert not is_dark()
    page.emulate_media(color_scheme="dark")
    assert is_dark()
    button(page, "Settings").click()
    page.get_by_label("Theme").select_option("light")
    page.get_by_label("Effort").select_option("low")
    page.get_by_label("Budget").fill("3")
    page.reload()
    assert not is_dark()

    sent = answer_with(page, mimic, "first", "<think>0123456789</think>Four")
    assert (sent[0]["reasoning_effort"], sent[0]["thinking_token_budget"]) == ("low", 3)
    page.locator("summary").click()
    expect(page.locator(".thought")).to_have_text("012")


def test_a_reply_is_rendered_and_copied_with_no_clipboard_api(page, mimic):
    code = "if a < b:\n\n\treturn '**'"
    answer = f"# Sum\n```py\n{code}\n```\n$$\\boxed{{51}}$$"
    page.evaluate("delete Navigator.prototype.clipboard")  # as on plain http from another host
    answer_with(page, mimic, "first", f"<think>So $x^2$ is **it**</think>{answer}")
    page.locator("summary").click()
    expect(page.locator(".thought :is(msup, strong)")).to_have_text(["x2", "it"])
    expect(page.locator(".answer :is(h1, .boxed)")).to_have_text(["Sum", "51"])
    expect(page.locator(".boxed")).to_have_css("border-top-style", "solid")

    for name, text in [("Copy the code", code), ("Copy the answer", answer)]:
        button(page, name).press("Enter")
        expect(button(page, name)).to_be_focused()
        page.get_by_label("Message").fill("")
        page.keyboard.press("Control+V")
        expect(page.get_by_label("Message")).to_have_value(text)


def test_the_policy_lets_no_other_script_run(browser, mimic):
    page = browser.new_page()
    served = mimic.request("/")[2].decode()
    planted = served.replace("</header>", "</header><script>window.ran = true</script>")
    page.route(mimic.url + "/", lambda route: route.fulfill(content_type="text/html", body=planted))
    page.goto(mimic.url)
    expect(page.locator("#model")).to_have_text("mimic")
    assert page.evaluate("[document.scripts.length, window.ran]") == [2, None]
    assert served != mimic.request("/")[2].decode(), "the nonce is new each time"
    page.close()


# ---- Keeping chats ----


def test_chats_survive_a_reload_each_with_its_system_prompt(page, mimic):
    button(page, "Settings").click()
    page.get_by_label("System prompt").fill("Be brief.")
    answer_with(page, mimic, "first", "<think>Hm</think>**One**")
    counts = page.locator(".counts").text_content()
    button(page, "New chat").click()
    page.get_by_label("System prompt").fill("Be kind.")
    answer_with(page, mimic, "second", "Two")

    page.reload()
    expect(page.locator(".question, .answer")).to_have_text(["second", "Two"])
    expect(page.locator("nav a")).to_have_text(["second", "first"])
    page.get_by_role("link", name="first").press("Enter")
    expect(page.locator(".answer strong, .counts")).to_have_text(["One", counts])
    sent = answer_with(page, mimic, "more", "Three")
    assert contents(sent[0]) == ["Be brief.", "first", "**One**", "more"]
    assert sent[0]["messages"][2]["reasoning_content"] == "Hm"

    page.once("dialog", lambda dialog: dialog.dismiss())
    button(page, "Delete second").click()
    page.once("dialog", lambda dialog: dialog.accept())
    button(page, "Delete first").click()
    expect(page.locator("article")).to_have_count(0)
    page.reload()
    expect(page.locator("nav a")).to_have_text(["second"])


def test_a_reload_in_mid_reply_keeps_all_that_came(page, mimic):
    # The stream is held open after a chunk that is too short to have been saved on its own account.
    chunk = {
        "choices": [{"delta": {"content": "So **far**"}}],
        "usage": {"reasoning_tokens": 0, "completion_tokens": 2},
    }
    hold = """text => {
        const start = stream => stream.enqueue(new TextEncoder().encode(text));
        fetch = async () => new Response(new ReadableStream({start}));
    }"""
    page.evaluate(hold, f"data: {json.dumps(chunk)}\n\n")
    send(page, "first")
    expect(page.locator(".answer strong")).to_have_text("far")
    page.reload()
    expect(page.locator(".answer")).to_have_text("So far")
    expect(page.locator(".counts")).to_have_text("0 reasoning · 2 answer tokens · unfinished")

    dictate(page, mimic, "a line\n" * 40, ignore_eos=True)
    send(page, "second")
    expect(page.locator(".counts").last).to_have_text(re.compile(r"\d{3,} answer tokens"))
    page.reload()
    expect(page.locator(".answer").last).to_contain_text("a line" * 10)


def test_edit_and_retry_by_the_keyboard_alone(page, mimic):
    def tab_back_to(target):
        for _ in range(12):
            page.keyboard.press("Shift+Tab")
            if target.evaluate("element => element === document.activeElement"):
                return
        pytest.fail("Tab does not reach it")

    answer_with(page, mimic, "first", "One")
    answer_with(page, mimic, "second", "Two")
    sent = dictate(page, mimic, "Deux")
    page.keyboard.press("ArrowUp")
    page.keyboard.type(" is dropped")
    page.keyboard.press("Escape")
    page.keyboard.press("ArrowUp")
    page.keyboard.type(", in French\n")
    expect(page.locator(".question, .answer")).to_have_text(["first", "One", "second, in French", "Deux"])
    expect(page.locator("#send")).to_have_text("Send")
    assert contents(sent[0]) == ["first", "One", "second, in French"]
    expect(page.locator("nav a")).to_have_count(1)

    # The turns after an earlier one are not lost.
    sent = dictate(page, mimic, "Uno")
    tab_back_to(button(page, "Retry").first)
    page.keyboard.press("Enter")
    expect(page.locator(".question, .answer")).to_have_text(["first", "Uno"])
    assert contents(sent[0]) == ["first"]
    expect(page.locator("nav a")).to_have_count(2)
    page.go_back()
    expect(page.locator(".answer")).to_have_text(["One", "Deux"])


def test_two_tabs_follow_each_other_and_overwrite_nothing(page, mimic):
    answer_with(page, mimic, "first", "One")
    other = page.context.new_page()
    other.goto(page.url)
    answer_with(other, mimic, "second", "Two")
    expect(page.locator(".answer")).to_have_text(["One", "Two"])

    button(page, "Edit").last.click()
    answer_with(other, mimic, "third", "Three")
    wait_until(lambda: "Three" in str(stored(page)), "this tab's storage has it")
    dictate(page, mimic, "Deux")
    button(page, "Ask again").click()
    expect(page.get_by_role("status")).to_contain_text("as a copy")
    expect(page.locator(".answer")).to_have_text(["One", "Deux"])
    for tab, answers in [(page, ["One", "Deux"]), (other, ["One", "Two", "Three"])]:
        tab.reload()
        expect(tab.locator(".answer")).to_have_text(answers)


def test_a_full_store_is_reported_and_the_chat_is_saved_once_there_is_room(page, mimic):
    page.evaluate("""() => {
        localStorage["ponder.chat.big"] = "x".repeat(10000);
        for (let size = 1 << 22; size; size >>= 1) try { localStorage[size] = "x".repeat(size) } catch {}
    }""")
    answer_with(page, mimic, "first", "One")
    expect(page.get_by_role("status")).to_contain_text("not saved")
    assert not page.evaluate("dispatchEvent(new Event('beforeunload', {cancelable: true}))"), "leaving asks first"
    button(page, "New chat").click()
    page.get_by_role("link", name="Not saved: first").click()
    expect(page.locator(".answer")).to_have_text("One")

    page.once("dialog", lambda dialog: dialog.accept())
    button(page, "Delete Unreadable chat").click()
    page.reload()
    expect(page.locator(".answer")).to_have_text("One")


def test_version_1_opens_and_what_cannot_be_read_is_left_alone(page, mimic):
    turn = {"question": "Q", "thought": "", "answer": "A", "reasoning": 0, "total": 2, "speed": 0, "ending": ""}
    good = {"version": 1, "revision": "r", "updated": 1, "system": "", "turns": [turn]}
    chats = {"good": good, "newer": good | {"version": 2}, "null": None, "odd": good | {"turns": [{"question": 1}]}}
    entries = {f"ponder.chat.{id}": json.dumps(chat) for id, chat in chats.items()} | {"ponder.chat.cut": '{"vers'}
    page.evaluate("entries => { Object.assign(localStorage, entries) }", entries)
    page.goto(mimic.url + "/#good")
    expect(page.locator(".question, .answer")).to_have_text(["Q", "A"])
    expect(page.locator("nav a")).to_have_text(["Q"] + ["Unreadable chat"] * 4)

    for id, fault in [("newer", "a newer ponder"), ("cut", "damaged")]:
        page.goto(f"{mimic.url}/#{id}")
        expect(page.get_by_role("status")).to_contain_text(fault)
        expect(page.locator("main")).to_have_text(entries[f"ponder.chat.{id}"])
    answer_with(page, mimic, "first", "One")
    assert stored(page).items() > entries.items()


def test_it_works_where_storage_is_forbidden(page, mimic):
    refuse = "{get() { throw new DOMException('denied', 'SecurityError') }}"
    page.add_init_script(
        f"for (const s of ['localStorage', 'sessionStorage']) Object.defineProperty(window, s, {refuse})"
    )
    page.reload()
    answer_with(page, mimic, "first", "One")
    expect(page.locator(".answer")).to_have_text("One")
    expect(page.get_by_role("status")).to_contain_text("not saved")


# ---- Markdown and maths ----

# An outline spells elements as tag(children), and a leaf of MathML as its text. Lines have a / between them.
HELPERS = """
function render(text, step = text.length) {
  const markdown = new Markdown(document.createElement("div"));
  for (let at = 0; at < text.length; at += step) {
    markdown.write(text.slice(at, at + step));
    markdown.draw();
  }
  return markdown.root;
}

function outline(node) {
  if (!node.localName || node.matches("mi, mn, mo, mtext")) return node.textContent.replaceAll("\\u00a0", " ");
  if (node.matches("figcaption, wbr, mspace, p:empty")) return "";
  const inside = [...node.childNodes].map(outline).filter(Boolean).join(node instanceof MathMLElement ? " " : "");
  if (node.matches(".line")) return (node.previousElementSibling ? "/" : "") + inside;
  if (node.matches(".formula")) return `${node.classList[1] ?? "maths"}(${inside})`;
  if (node.matches("a")) return `a(${inside} -> ${node.getAttribute("href")})`;
  if (node.matches("div, figure, pre, math")) return inside;
  if (node.matches("mrow")) return node.classList[0] ? `${node.classList[0]}(${inside})` : inside;
  return `${node.localName}${parseInt(node.style.listStyleType.slice(1)) || ""}(${inside})`;
}
"""

MARKDOWN = {
    "# One\ntwo\nthree\n\n---\n### *Four*": "h1(One)p(two/three)hr()h3(em(Four))",
    "a\r\n\r\n- b\r\n": "p(a)ul(li(p(b)))",
    "**a *b* c** ***d*** _e_ ~~f~~": "p(strong(a em(b) c) em(strong(d)) em(e) del(f))",
    "**Note:**text 是**重点**。": "p(strong(Note:)text 是strong(重点)。)",
    r"\*a\* `` `b` `` `**$c$**`": "p(*a* code(`b`) code(**$c$**))",
    "1. a\n  - b\n    - c\n\n   d\n2. e\n\nf": "ol(li1(p(a)ul(li(p(b)ul(li(p(c)))))p(d))li2(p(e)))p(f)",
    "- a\n\t- b\n\n7) c": "ul(li(p(a)ul(li(p(b)))))ol(li7(p(c)))",
    "> a\n> > b\n> - c\n\nd": "blockquote(p(a)blockquote(p(b))ul(li(p(c))))p(d)",
    "````md\n```\n# a\n\n```\n````\nb": "code(```\n# a\n\n```)p(b)",
    "1. a\n   ```c\n   b\n     c\nd\n   ```\n2. e": "ol(li1(p(a)code(b\n  c\nd))li2(p(e)))",
    "a|b\n-|-c": "p(a|b/-|-c)",  # a table until its last letter
    "```\nnever closed": "code(never closed)",
    "x\n| a | b |\n|:-|-:|\n| *c* | d\\|e |\ny": "p(x)table(tr(th(a)th(b))tr(td(em(c))td(d|e)))p(y)",
    "a | b\n-|-\n$|x|$ | `c|d`": "table(tr(th(a)th(b))tr(td(maths(| x |))td(code(c|d))))",
    "$ | $\n-|-\n$5 | $6<br>7": "table(tr(th($)th($))tr(td($5)td($6\n7)))",
    "[*a*](https://a.test/b_(c))": "p(a(em(a) -> https://a.test/b_(c)))",
    "at http://d.test/_e_f.": "p(at a(http://d.test/_e_f -> http://d.test/_e_f).)",
    "![cat](https://a.test/c.png)": "p(a(cat -> https://a.test/c.png))",
    r"$a$, $ b + 1 $, \(c\), the $n$th": "p(maths(a), maths(b + 1), maths(c), the maths(n)th)",
    "**$d^*$**": "p(strong(maths(msup(d ∗))))",
    r"$$a$$ and \[b\] \boxed{5}": "p(display(a)and display(b)maths(boxed(5)))",
    "So: $$\na\n- b\n$$ then": "p(So: display(a − b)/then)",
    "- a\n  \\[\n\n  b\n\n  \\]\n- c": "ul(li(p(adisplay(b)))li(p(c)))",
    "\\begin{align*}\na &= b\n\\end{align*}": "p(display(mtable(mtr(mtd(a) mtd(= b)))))",
    "$$ never closed\n\n# Next": "p($$ never closed\n)h1(Next)",
    r"$5 (or $\pi$), $6, so x = 1. Then $ y $": "p($5 (or maths(π)), $6, so x = 1. Then maths(y))",
}

PLAIN = [
    "$5 and $10",
    "from $5-$10, or 5$ and 10$, or $ 5 and $ 10",
    "Price ($) and cost ($)",
    "$HOME/$USER, and $$ is the pid",
    "2*3*4 and (a+b)*c*d and 2**3 + 4**5 and a * b * c",
    "snake_case_name, ~5 or ~6, a[i](x)",
    "51.",
    ">= 5",
    "#hash",
    "<b onclick=x>a</b> &lt; <img src=x>",
    "[a](javascript:alert(1)) [b](JaVaScRiPt:x) [c](data:text/html,x) ![d](//a.test/x) [e](v1/models) <javascript:x>",
]

MATHS = {
    r"\frac{a+1}{2} \dfrac12 {a \over b}": "mfrac(a + 1 2) mfrac(1 2) mfrac(a b)",
    r"\sqrt{2} \sqrt[3]{x}": "msqrt(2) mroot(x 3)",
    r"x_i^2 y^2_j 2^10 1,000.5": "msubsup(x i 2) msubsup(y j 2) msup(2 1) 0 1,000 . 5",
    r"\sum_{i=1}^n \int\limits_0^\infty \lim_{x \to 0}": "munderover(∑ i = 1 n) msubsup(∫ 0 ∞) munder(lim x → 0)",
    r"\sin\theta \leq \operatorname{tr} A \not= 90^\circ": "sin θ ≤ tr A ≠ 90 °",
    r"\mathbb{RA} \mathbf{v1} \mathcal{L} \hat{x}": "ℝ 𝔸 𝐯 𝟏 ℒ mover(x ˆ)",
    r"\left\{ \binom{n}{k} \right. \big( \}": "{ ( mfrac(n k) ) ( }",
    r"\boxed{\text{50\% of $x$}}": "boxed(50% of  x)",
    r"\begin{bmatrix} 1 & 2 \\[2pt] 3 & 4 \\ \end{bmatrix}": "[ mtable(mtr(mtd(1) mtd(2)) mtr(mtd(3) mtd(4))) ]",
    r"\begin{cases} 1 & \text{if } x \\ 0 \end{cases}": "{ mtable(mtr(mtd(1) mtd(if  x)) mtr(mtd(0)))",
    r"\begin{array}{c|c} \hline a & b \end{array}": "mtable(mtr(mtd(a) mtd(b)))",
    r"\unheard{a}{b} \constructor \href{x}": r"\unheard { a } { b } \constructor \href { x }",
    r"\frac{1}{": "mfrac(1)",
}

HOSTILE = [
    "> ",
    "- ",
    "*a ",
    "**a *",
    "_",
    "[",
    "[a](",
    "](",
    "`a``",
    "$",
    "$ a ",
    "\\(",
    "\\boxed{",
    "\\begin{a}",
    "|",
]
HOSTILE += ["|a\n|-\n", "$$\n", "\\[\n\n\\a\n", "http://", " ", "\n", "```\n", "🦩"]
HOSTILE_TEX = ["{", "x^", "\\sqrt", "\\frac1", "\\left(", "\\begin{pmatrix}1&", "\\text{$", "&", "\\\\", "a\\over "]


@pytest.fixture(scope="module")
def bench(browser):
    """An empty page with the two scripts that render, so that tests can call them."""
    page = browser.new_page()
    for name in ("page_maths.js", "page_markdown.js"):
        page.add_script_tag(path=ROOT / "api" / name)
    page.add_script_tag(content=HELPERS)
    return page


@pytest.mark.parametrize("text", [*MARKDOWN, *PLAIN])
def test_markdown(bench, text):
    assert bench.evaluate("text => outline(render(text))", text) == MARKDOWN.get(text, f"p({text})")


@pytest.mark.parametrize("tex", MATHS)
def test_maths(bench, tex):
    assert bench.evaluate("tex => outline(makeFormula(tex, true))", tex) == f"display({MATHS[tex]})"


def test_a_formula_that_cannot_be_read_is_shown_as_written(bench):
    for tex in ["a } b", r"\text{open", "{" * 100 + "x" + "}" * 100]:
        assert bench.evaluate("tex => makeFormula(tex, true).textContent", tex) == tex


def test_each_moment_of_a_stream_looks_like_its_text_drawn_at_once(bench):
    differences = """texts => texts.filter(text => {
        const markdown = new Markdown(document.createElement("div"));
        return text.split("").some((character, at) => {
            markdown.write(character);
            markdown.draw();
            return markdown.root.innerHTML !== render(text.slice(0, at + 1)).innerHTML;
        });
    })"""
    assert bench.evaluate(differences, [*MARKDOWN, *PLAIN]) == []


def test_random_text_raises_no_error_and_looks_the_same_however_it_is_cut(bench):
    words = re.findall(r"\\[a-z]+|\$\$|`+|\\?.|\n", " ".join([*MARKDOWN, *MATHS])) + HOSTILE + HOSTILE_TEX
    draw = random.Random(1)
    texts = ["".join(draw.choices(words, k=40)) for _ in range(200)]
    texts += ["\\[" + text.replace("\n", " ") + "\\]" for text in texts]
    assert bench.evaluate("texts => texts.filter(t => render(t, 3).innerHTML !== render(t).innerHTML)", texts) == []


@pytest.mark.parametrize("start, piece", [("", "a *b*\n"), ("", "- a\n"), ("```\n", "a\n"), ("a|b\n-|-\n", "c|d\n")])
def test_finished_lines_are_neither_read_nor_drawn_again(bench, start, piece):
    work = """([start, piece]) => {
        const markdown = new Markdown(document.createElement("div")), read = markdown.read;
        markdown.write(start + piece.repeat(500));
        markdown.draw();
        const finished = [...markdown.root.querySelectorAll("*")];
        let characters = 0;
        markdown.read = line => { characters += line.length; read.call(markdown, line) };
        markdown.write(piece);
        markdown.draw();
        return [characters, finished.every(element => markdown.root.contains(element))];
    }"""
    assert bench.evaluate(work, [start, piece]) == [len(piece) - 1, True]


def test_an_endless_line_is_read_in_pieces_and_loses_nothing(bench):
    for line in ["a word. " * 2000 + "end", "x" + "🦩" * 6000]:
        for start in ["", "# ", "```\n"]:
            shown = bench.evaluate("text => render(text, 999).querySelector('p, h1, code').textContent", start + line)
            assert shown == line
    pieces = bench.evaluate("text => [...render(text).querySelectorAll('.cut')].map(e => e.textContent)", line)
    assert len(pieces) == 3 and all(set(piece) == {"🦩"} for piece in pieces)


def test_no_text_nests_without_bound(bench):
    depths = """texts => texts.map(text => {
        const depth = element => 1 + [...element.children].reduce((most, child) => Math.max(most, depth(child)), 0);
        return depth(render(text));
    })"""
    texts = [piece * (20_000 // len(piece)) for piece in HOSTILE] + ["*a " * 600 + "b* " * 600]
    texts += ["\\[" + piece * (3900 // len(piece)) + "\\]" for piece in HOSTILE_TEX]
    assert max(bench.evaluate(depths, texts)) < 100
