"""`ponder chat`, typed at through a pseudo-terminal. What reached the conversation is read from `/save`."""

import json
import re
import signal
import subprocess
import termios

import pytest
from paths import PONDER
from screens import Screen
from test_cli import script

UP, LEFT, BACKSPACE, CTRL_C, CTRL_D, ALT_ENTER = "\x1b[A", "\x1b[D", "\x7f", "\x03", "\x04", "\x1b\r"
COUNTS = "tok/s"

needs_libedit = pytest.mark.skipif(b"el_wgets" not in PONDER.read_bytes(), reason="built without libedit")

# With TERM=dumb, ponder takes the same way as a build without libedit.
either_editor = pytest.mark.parametrize("term", ["xterm", "dumb"])

# This template shows the model only a little of each message, so a long one costs nothing.
BRIEF = "{% for m in messages %}{{ m.content[:8] }}{% endfor %}"
QUICK = ("--chat-template", BRIEF, "--max-tokens", 1)
ENDLESS = ("--temperature", 0, "--frequency-penalty", -2, "--presence-penalty", -2)


def pasted(text):
    return f"\x1b[200~{text}\x1b[201~"


class Chat(Screen):
    def __init__(self, folder, model, *flags, term="xterm", **variables):
        self.folder = folder
        settings = {"TERM": term, "HOME": folder, "LANG": "C"} | variables
        super().__init__(PONDER, "chat", model, "--device", "cpu", "-t", 1, *flags, cwd=folder, env=settings)
        self.until("> ")

    def say(self, keys, mark=COUNTS):
        """Types a line, and gives all that is shown until the prompt after the mark."""
        return self.until(mark, keys + "\r") + self.until("> ")

    def messages(self):
        self.say("/save! seen.json", "[saved")
        return json.loads((self.folder / "seen.json").read_text())["messages"]

    def questions(self):
        return [message["content"] for message in self.messages() if message["role"] == "user"]


@pytest.fixture
def chat(models, tmp_path):
    return lambda *flags, model="mimic", **settings: Chat(tmp_path, models / model, *flags, **settings)


# ---- Typing and pasting ----


@either_editor
def test_a_paste_is_one_message_and_arrives_whole(chat, term):
    texts = [
        "one\ntwo\nthree",
        "x" * 6000,
        "".join(f"{n:>5} naïve 漢字 🦩\t.\n" for n in range(5300)),
        "/clear",
        " /exit\n/help",
        '"""A docstring."""',
        "a \x1b[2J b \x9b c \0 d",
    ]
    assert len(texts[2]) > 100_000
    with chat(*QUICK, term=term) as c:
        for text in texts:
            shown = c.say(pasted(text.replace("\n", "\r")))
            assert "\x1b[2J" not in shown and "\x9b" not in shown
        c.say("before " + pasted("a\r\nb" * 50) + " after")
        assert c.questions() == [*texts, "before " + "a\nb" * 50 + " after"]


@either_editor
def test_a_paste_without_brackets_is_known_by_its_speed(chat, term):
    with chat(*QUICK, term=term) as c:
        c.say("/one\r\ttwo\rthree")
        c.say("é" * 6000)
        assert c.questions() == ["/one\n\ttwo\nthree", "é" * 6000]


@either_editor
def test_typing_and_rubbing_out(chat, term):
    with chat(*QUICK, term=term) as c:
        c.say("café 漢字" + BACKSPACE + "🦩")
        c.say("keep" + pasted("y" * 5000) + BACKSPACE + "!")
        c.say("wrong\x15right")
        for line in ('"""', "one", "", "/clear"):
            c.until(". ", line + "\r")
        c.say('two"""')
        c.say(" /help")
        c.say("/etc/hosts is what?")
        assert c.questions() == ["café 漢🦩", "keep!", "right", "one\n\n/clear\ntwo", "/help", "/etc/hosts is what?"]


@needs_libedit
def test_editing_and_a_history_that_lasts(chat, tmp_path):
    with chat(*QUICK) as c:
        c.say("né" + LEFT + "o")
        c.say(UP + "!" + ALT_ENTER + "more")
        c.say(pasted("/x"))
        c.say(UP)
        c.say(pasted("z" * 5000))
        c.say(UP)
        c.say("/he\t", "/system [TEXT]")
        assert c.questions() == ["noé", "noé!\nmore", "/x", "/x", "z" * 5000, "z" * 5000]

    with chat(*QUICK) as c:
        c.say(UP * 4)
        assert c.questions() == ["noé!\nmore"]
    assert (tmp_path / ".local/state/ponder/history").stat().st_mode & 0o777 == 0o600


@needs_libedit
def test_the_history_can_be_turned_off_and_spoils_no_other_file(chat, tmp_path):
    with chat(*QUICK, PONDER_HISTORY="") as c:
        c.say("secret")
    assert not list(tmp_path.iterdir())

    (tmp_path / "notes").write_text("mine\n")
    with chat(*QUICK, PONDER_HISTORY="notes") as c:
        assert "the history cannot be kept in notes" in c.say("hello")
    assert (tmp_path / "notes").read_text() == "mine\n"


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"], ids=repr)
def test_piped_lines_are_turns_and_only_answers_come_out(models, tmp_path, line_end):
    lines = [
        "\ufeff" + script("<think>hm</think>yes"),
        "/what",
        "",
        "/clear",
        '"""' + script("a\nb") + '"""',
        "/save a",
    ]
    command = [PONDER, "chat", models / "mimic", "--stop", "$"]
    done = subprocess.run(
        command, input="\n".join(lines).replace("\n", line_end).encode(), capture_output=True, cwd=tmp_path
    )
    assert done.returncode == 0 and done.stdout == b"yes\na\nb\n"
    assert b"hm\n" in done.stderr and b"[6 tokens, 4 reasoning" not in done.stdout and b"/what is not" in done.stderr
    assert json.loads((tmp_path / "a").read_text())["messages"][0]["content"] == script("a\nb")


# ---- Replies ----


def test_the_thought_is_dim_controls_are_shown_and_an_error_is_outlived(chat):
    with chat("--stop", "$") as c:
        shown = c.say(pasted(script("<think>hm</think>y\x1b]0;x\x07\r")))
        assert "\x1b[2mh\x1b[0m" in shown and "y\\x1b]0;x\\x07" in shown and "[13 tokens, 4 reasoning, " in shown
        assert "maximum context length" in c.say(pasted("a" * 40000), "taken back")
        c.say(pasted(script("fine")))
        replies = [m for m in c.messages() if m["role"] == "assistant"]
        assert [(m.get("reasoning_content"), m["content"]) for m in replies] == [
            ("hm", "y\x1b]0;x\x07\n"),
            (None, "fine"),
        ]


@either_editor
def test_ctrl_c_never_loses_the_conversation(chat, term):
    with chat(*ENDLESS, "--device", "plain", "-b", 32, model="qwen3-far", term=term) as c:
        # In a reply.
        c.until("\n", "hello\r")
        c.until("\\x")  # a control character, which this model is sure to write
        c.until("interrupted]", CTRL_C)
        c.until("> ")

        # At the prompt, empty or not; in a block; and while a long prompt is read.
        c.until("/exit leaves", CTRL_C)
        c.until("dropped", "dropped")
        c.until("> ", CTRL_C)
        c.until(". ", '"""dropped\r')
        c.until("> ", CTRL_C)
        shown = c.until(" tokens", pasted("a" * 30000) + "\r")
        assert re.search(r"reading the prompt: \d+ of 30\d\d\d tokens", shown)
        c.until("interrupted: the message was taken back", CTRL_C)
        c.until("> ")

        messages = c.messages()
        assert [m["role"] for m in messages] == ["user", "assistant"] and messages[0]["content"] == "hello"


def test_what_is_typed_ahead_waits_whole(chat):
    with chat(*QUICK) as c:
        c.type("first" + BACKSPACE + "t\r/clear\rsecond\r" + pasted("w" * 9000) + "\rthird\r")
        for _ in range(4):
            c.until(COUNTS)
        c.until("> ")
        assert c.questions() == ["second", "w" * 9000, "third"]


@either_editor
@pytest.mark.parametrize("way", [CTRL_D, "/exit\r", signal.SIGTERM, signal.SIGHUP], ids=repr)
def test_the_terminal_is_left_as_it_was_found(chat, term, way):
    with chat(term=term) as c:
        assert not c.modes()[3] & (termios.ECHO | termios.ICANON)
        c.type(way) if isinstance(way, str) else c.process.send_signal(way)
        assert c.process.wait(60) == (0 if isinstance(way, str) else -way)
        assert c.modes() == c.first_modes
        c.until("\x1b[?2004l" if term == "xterm" else "")


def test_so_it_is_after_a_load_that_fails(tmp_path):
    with Screen(PONDER, "chat", tmp_path, env={"TERM": "xterm"}) as screen:
        assert screen.process.wait(60) == 1 and screen.modes() == screen.first_modes


def test_ctrl_z_lends_the_terminal_to_the_shell(models, tmp_path):
    with Screen("sh", "-im", cwd=tmp_path, env={"TERM": "xterm", "PS1": "shell$ "}) as screen:
        screen.until("shell$ ")
        screen.until("> ", f"{PONDER} chat {models / 'mimic'} -n 1\r")
        screen.until("half", "half")
        assert "\x1b[?2004l" in screen.until("shell$ ", "\x1a") and screen.modes() == screen.first_modes
        screen.until("> half", "fg\r")
        screen.until(COUNTS, "\r")
        screen.until("shell$ ", "/exit\r")


# ---- Commands ----


def test_an_unknown_or_misused_command_reaches_no_model(chat):
    with chat(*QUICK) as c:
        c.say("/hlep", "/hlep is not a command")
        c.say("/clear all", "takes nothing")
        c.say("/think hard", "/think takes on, off")
        c.say("/load", "which FILE?")
        shown = c.say("/help", "Ctrl-C")
        assert all(name in shown for name in ("/clear", "/system", "/think", "/save", "/load", "/exit"))
        assert c.messages() == []


def test_system_and_clear(chat):
    with chat(*QUICK, "--system", "first") as c:
        c.say("/system", "system: first")
        c.say("hello")
        c.until(". ", '/system """Be\r')
        c.say('brief."""', "system: Be")
        assert [m["content"] for m in c.messages()[:2]] == ["Be\nbrief.", "hello"]
        c.say("/clear", "new conversation")
        assert c.messages() == [{"role": "system", "content": "Be\nbrief."}]
        c.say("/system none", "no system prompt")
        assert c.messages() == []


def test_think_changes_the_next_replies(chat):
    opens_a_thought = "{{ messages[-1].content }}{{ '<think></think>' if enable_thinking is false else '<think>' }}"
    with chat("--chat-template", opens_a_thought, "-n", 40, *ENDLESS) as c:

        def reasoning_after(command, said):
            c.say(command, said)
            return int(re.search(r"(\d+) reasoning", c.say(pasted("~" * 700)))[1])

        assert reasoning_after("/think off", "thinking is off") == 0
        assert reasoning_after("/think on", "thinking is on") == 40
        assert 5 <= reasoning_after("/think 5", "at most 5 tokens") <= 8
        assert 16 <= reasoning_after("/think minimal", "minimal effort") <= 19
        assert reasoning_after("/think default", "as the template has it") == 40


def test_a_saved_chat_goes_on_in_another(chat, tmp_path, mimic):
    with chat("--stop", "$") as c:
        c.say(pasted(script("<think>hm</think>yes")))
        c.say("/save '~/my chat.json' ", "saved 2 messages")
    saved = json.loads((tmp_path / "my chat.json").read_text())
    reply = {"role": "assistant", "content": "yes", "reasoning_content": "hm"}
    assert saved["version"] == 1 and saved["messages"][1] == reply
    assert mimic.post("/v1/chat/completions", **saved, max_tokens=1)["usage"]["prompt_tokens"] > 512

    with chat(*QUICK) as c:
        assert "assistant: yes" in c.say("/load my chat.json", "loaded 2 messages")
        c.say("more")
        c.say("/save", "saved 4 messages in my chat.json")
    assert json.loads((tmp_path / "my chat.json").read_text())["messages"][:2] == saved["messages"]


def test_save_clobbers_nothing_unasked(chat, tmp_path):
    (tmp_path / "notes").write_text("mine")
    (tmp_path / "link").symlink_to("notes")
    with chat(*QUICK) as c:
        c.say("hello")
        c.say("/save notes", "notes holds something else")
        c.say("/save no/such/folder", "No such file or directory")
        c.say("/save! .", "not a regular file")
        assert (tmp_path / "notes").read_text() == "mine"

        c.say("/save! link", "saved 2")
        c.say("/clear", "new conversation")
        c.say("/save notes", "notes holds something else")
        assert len(json.loads((tmp_path / "notes").read_text())["messages"]) == 2

        c.say("/save a", "saved 0")
        (tmp_path / "a").write_text("changed by someone else")
        c.say("/save", "a holds something else")
    assert not list(tmp_path.glob("*.??????"))


def test_load_takes_files_as_people_save_them_or_says_why_not(chat, tmp_path):
    messages = [
        {"role": "user", "content": [{"type": "text", "text": "é"}]},
        {"role": "assistant", "content": "\x1b[2J"},
    ]
    good = [
        json.dumps(messages).encode(),
        ("\ufeff" + json.dumps({"model": "m", "messages": messages}, indent=1).replace("\n", "\r\n")).encode(),
    ]
    bad = {
        b'{"messages": [': "cannot load f",
        b"": "cannot load f",
        json.dumps(messages).encode("utf-16"): "not UTF-8",
        b'{"format": "ponder-chat", "version": 2, "messages": []}': "its version is not 1",
        b'{"turns": []}': "no list of messages",
        b"[1]": "must be an object",
        b'[{"role": "robot", "content": "x"}]': "needs a role",
    }
    with chat(*QUICK) as c:
        for content in good:
            c.say("/clear", "new conversation")
            (tmp_path / "f").write_bytes(content)
            assert "\x1b[2J" not in c.say("/load f", "loaded 2 messages")
            c.say("/save", "f holds something else")
        for content, cause in bad.items():
            (tmp_path / "f").write_bytes(content)
            c.say("/load f", cause)
        c.say("/load missing", "No such file")
        assert c.messages() == messages
