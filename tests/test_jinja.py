"""`ponder template` renders what transformers renders, byte for byte, and refuses what it refuses."""

import copy
import gzip
import json
import re
import subprocess

import pytest
from paths import PONDER, SHARED, needs_shared
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers.utils.chat_template_utils import render_jinja_template

TOKENS = {"bos_token": "<s>", "eos_token": "</s>"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("template")
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({symbol: i for i, symbol in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(list(TOKENS.values()))
    tokenizer.save(str(path / "tokenizer.json"))
    (path / "tokenizer_config.json").write_text(json.dumps(TOKENS))
    return path


def ours(folder, template, request):
    """The prompt, or None if the template was refused."""
    file = folder / "under_test.jinja"
    file.write_bytes(template.encode())
    command = [PONDER, "template", folder, "--chat-template", file]
    result = subprocess.run(command, input=json.dumps(request).encode(), capture_output=True, timeout=60)
    if result.returncode == 0:
        return result.stdout.decode()
    assert result.returncode == 1 and re.search(rb"line \d+: ", result.stderr), (template, result.stderr)
    return None


def theirs(template, request):
    options = {**TOKENS, **request.get("chat_template_kwargs", {})}
    options |= {"tools": request.get("tools"), "add_generation_prompt": request["add_generation_prompt"]}
    try:
        return render_jinja_template([request["messages"]], chat_template=template, **options)[0][0]
    except Exception:  # a template can raise any of Python's errors
        return None


# ---- The language ----

VARIABLES = {
    "s": " Héllo, wörld 🦩\n",
    "nul": "a\0b",
    "xs": [3, 1, 2],
    "d": {"b": 1, "a": [True, None, 2.0], "C": "<'é\">"},
    "people": [{"name": "bo", "age": 30, "pet": {"kind": "cat"}}, {"name": "Al", "age": 4}, {"name": "Cy", "age": 30}],
    "wide": {f"k{i}": i for i in range(40)},
    "big": 2**64 - 1,
    "null": None,
}
GREETING = {
    "messages": [{"role": "user", "content": "Hi"}],
    "add_generation_prompt": True,
    "chat_template_kwargs": VARIABLES,
}

# Each line is printed as {{ line }}.
EXPRESSIONS = r"""
1, 1.0, 1e-7, 1E3, 1e16, 0.1 + 0.2, -0.0, big, true, False, none, None
'a' "b"   'c', '}}', "%}", '\n\t\\\'\"\x41\u00e9\q\x00'
[], [1,], (), (1,), (1), {}, {'a': {'b': 1}}, {1: 2, 1.0: 3, none: (1, 2),}, [missing]
["it's", 'a"b', '\'"', '\x7f\x80\xa0\xad\u200b\u2028\ue000é🦩', nul], d
7 // 2, -7 // 2, 7 // -2, 7 % 3, -7 % 3, 7 % -3, 7 / 2, 4 / 2, 1.5 * 2, 1 - 0.5, true + true, -true, 1 - -3
1 + 2 * 3, (1 + 2) * 3, 10 - 2 - 3, 1 ~ 2 * 3, 'a' + 1 ~ 2, 'a' + ' b ' | trim, -3 | string
'ab' * 2, 2 * [1], 'a' * -1, '' * 5, [1] + [2], (1,) + (2,), 'a' ~ none ~ missing ~ [1] ~ 1.0
1 < 2 < 3, 1 < 3 < 2, 2 <= 2, 2 >= 3, 3 > 2, 1 == 1.0, 1 == true, 1 != '1', (1 == 2) == false
2 < 2, 2 > 2, 2 >= 2, 3 <= 2, 1.5 < 2, 'a' < 'b', 'é' > 'z', 'a' < 'ab', [1] == (1,), missing == other
d == {'a': [1, none, 2], 'C': d.C, 'b': 1}, d == {'b': 1}, xs == [3, 1, 2], none == missing
0 or 'x', 1 and 'x', '' and missing.x, 1 or missing.x, not xs | length == 1, not not [], 0 or 1 and 2
'll' in s, '' in '', 3 in xs, 4 not in xs, 'a' in d, 1 in missing, missing in d, 2 in range(3), not 1 in xs
1 if xs else 2, 1 if [] else 2 if {} else 3, (1 if false) is defined, 1 if 0 if 1 else 2
xs[0], xs[-1], xs[3], xs[-4], people.0.pet.kind, [xs].0.1, xs['a'], xs[true], s[2], s[-2], nul[1], d[1], xs[1.0]
xs[1:], xs[:-1], xs[::-1], xs[:], xs[::2], xs[5:], xs[2:1], xs[-9:9], xs[9:-9:-2], xs[none:2], (1, 2)[1:]
s[1:3], s[-3:], s[::-1], s[1::3], s[:0], s[99:], nul[::-1], nul | length, s | length, s | list
null.x, null['x'], d.missing, d['a'][2], s.missing, 5.x, wide.k39, wide['k7'], wide.k40, wide | length
{'items': 1}['items'], {'items': 1}.items is number, {}['items'] is defined, xs.append is defined
missing | length, missing | list, missing ~ '', missing | string, missing | trim, missing | items | list
d.get('b'), d.get('z'), d.get('z', 5), d.keys() | list, d.values() | list, d.items() | list
d.items() | length, 'b' in d.keys(), d | list, d | items | list
dict(a=1, b=2), dict(d, b=5), dict([('a', 1)]), dict(**d), namespace(a=1).a, namespace({'a': 2})['a']
range(3) | list, range(1, 9, 3) | list, range(5, -1, -2) | list, range(3, 1) | list, range(1, 2) | length
range(5)[-1], range(5)[1:3] | list, range(3) | reverse | list, range(0) or 'empty'
s.strip(), s.lstrip(), s.rstrip(), s.strip(' H🦩\n'), '\u3000\x1c\xa0a\u200b'.strip(), 'xax' | trim('x')
s.split(), s.split('l'), s.split('l', 1), s.split('l', 0), ''.split(), ''.split(','), ',a,'.split(',')
'a  b\u3000 c'.split(), ' '.split(), 'aaa'.split('aa'), 'a b'.split(sep=' ')
s.startswith(' H'), s.startswith(('x', ' ')), s.endswith('🦩\n'), s.endswith('x'), ''.endswith(''), ''.endswith('x')
s.replace('l', 'LL'), s.replace('l', '', 2), 'é🦩'.replace('', '-'), ''.replace('', 'x'), 123 | replace(2, 5)
s.upper(), s.lower(), s | upper, 'ÉA' | lower, 'éA b' | capitalize, "it's 1e".title(), none | upper, nul | upper
xs | join, xs | join(', '), d | join, 'abc' | join('-'), '<{}>'.format('a'), '{}{} {}'.format(1, xs, none)
'a\n\nb\n' | indent, 'a\nb' | indent(2, true), 'a\n\nb' | indent('> '), '' | indent(first=true)
'<' + '<' | safe, '<' | safe + '<a href="x">&\'', '<' | safe + '<' | safe, '<' ~ '<' | safe, 1 | safe
d | tojson, d | tojson(indent=2), d | tojson(ensure_ascii=true), d | tojson(sort_keys=true), nul | tojson
d | tojson(separators=(',', ':')), [[], {}, ()] | tojson(indent=4), xs | tojson(indent=0), xs | tojson(indent='\t')
[1e-7, big, s, '\x1f\x7f'] | tojson, 'é🦩"' | tojson(true)
'42' | int, ' -4.7 ' | int, 'x' | int, '' | int, '0x1' | int, '1-' | int(7), 3.9 | int, true | int, none | int
'1.5' | float, 2 | float, 'x' | float, [] | float(1), '1e3' | float
missing | default('x'), null | default('x'), '' | default('x', true), missing | default, 0 | default(1, boolean=true)
xs | first, xs | last, [] | first, s | last, d | first, xs | reverse | list, 'aé' | reverse
xs | sort, xs | sort(reverse=true), ['b', 'A', 'C'] | sort, ['b', 'A', 'C'] | sort(case_sensitive=true), wide | sort
people | sort(attribute='age') | map(attribute='name') | list, people | sort(true, attribute='age')
d | dictsort, d | dictsort(true), xs | min, xs | max, [] | max, people | max(attribute='age'), ['a', 'B'] | max
[1, 2, 1.0, 'a', 'A'] | unique | list, people | unique(attribute='age') | list, (wide | list * 2) | unique | list
xs | map('string') | list, ['a '] | map('replace', 'a', 'b') | map('trim') | list, null | map('upper') | list
people[:1] | map(attribute='pet.kind') | list, [xs] | map(attribute='0') | list, [xs] | map(attribute=1) | list
xs | select('ne', 1) | list, xs | reject('equalto', 1) | list, [0, 1, ''] | select | list, xs | select('!=', 3) | list
people | selectattr('pet') | list, people | rejectattr('age', '==', 30) | list, null | selectattr('a') | list
people | selectattr('name', 'in', ['Al']) | first, people | selectattr('pet', 'undefined') | list | length
'truthy' if [] | select else 'falsy', xs | select is sequence, xs | select is iterable
1 is in xs, 1 is not in [2], 1 is eq 1, 1 is ne(1), null is sameas none, 0 is sameas false, true is sameas true
strftime_now is defined, strftime_now('%Y') | length, tools, documents
bos_token ~ messages[0].content ~ eos_token, add_generation_prompt
""".strip().splitlines()

TYPE_TESTS = "defined undefined none boolean integer float number string mapping sequence iterable true false"
SUBJECTS = "missing, none, true, false, 0, 1, 1.5, big, '', [], (), {}, range(1), d.keys(), namespace(), range"

STATEMENTS = [
    *("{% for v in [" + SUBJECTS + "] %}{{ v is " + test + " }} {% endfor %}" for test in TYPE_TESTS.split()),
    "{% for v in [" + SUBJECTS + "] %}{{ not v }} {% endfor %}",
    "{% for x in xs %}{% if x == 1 %}a{% elif x == 2 %}b{% else %}c{% endif %}{% endfor %}",
    "{% if 0 %}a{% else %}{% if 0 %}b{% endif %}c{% endif %}",
    "{% for x in xs %}{{ loop.index, loop.index0, loop.first, loop.last }}{% endfor %}",
    "{% for x in xs %}{{ loop.length, loop.previtem, loop['nextitem'] }}{% endfor %}",
    "{% for x in range(9) if x % 2 %}{{ x, loop.index, loop.last, loop.nextitem, loop.length }}{% endfor %}",
    "{% set ns = namespace(go=true) %}{% for x in xs if ns.go %}{{ x }}{% set ns.go = x != 1 %}{% endfor %}",
    "{% set ns = namespace(go=1) %}{% for x in xs if ns.go %}{{ loop.last }}{% set ns.go = 0 %}{% endfor %}",
    "{% for x in range(9) %}{% if x == 1 %}{% continue %}{% elif x == 4 %}{% break %}{% endif %}{{ x }}{% endfor %}",
    "{% for x in xs %}{% for y in 'ab' %}{{ loop.index }}{% endfor %}{{ loop.index }};{% endfor %}",
    "{% for k, v in d.items() %}{{ k }}={{ v }} {% endfor %}{% for k in d %}{{ k }}{% endfor %}",
    "{% for x in missing %}a{% endfor %}{% for c in nul %}[{{ c }}]{% endfor %}",
    "{% set a = 1 %}{% for x in xs %}{{ a }}{% set a = a + x %}{{ a }} {% endfor %}{{ a }}{{ x }}",
    "{% if 1 %}{% set a = 1 %}{% endif %}{{ a }}{% set a, b = 2, 3 %}{% set a, b = b, a %}{{ a }}{{ b }}",
    "{% set ns = namespace(s='', l=[]) %}{% for x in range(40) %}{% set ns.s = ns.s ~ x %}"
    "{% set ns.l = ns.l + [x ~ ''] %}{% set ns.new = {'x': x ~ ''} %}{% endfor %}{{ ns.s, ns.l, ns.new }}",
    "{% set a = 'x' + 'y' %}{% set b = a + '1' %}{% set c = a + '2' %}{{ a, b, c, b + b, a[:1] + 'z', a }}",
    "{% set a = [1] + [2] %}{% set b = a + [3] %}{% set c = a + [4] %}{{ a, b, c }}",
    "{% set ns = namespace() %}{% for x in xs %}{% for y in xs %}{% set ns.n = y %}{% endfor %}"
    "{% set inner = namespace(v='') %}{% for y in xs %}{% set inner.v = inner.v ~ y %}{% endfor %}"
    "{% if x == 1 %}{% set ns.kept = inner %}{% endif %}{% endfor %}{{ ns.n, ns.kept.v }}",
    "{% set a %} x{{ 1 }} {% set b = 1 %}{% endset %}[{{ a }}{{ b }}]{% set a | trim | upper %} y {% endset %}{{ a }}",
    "{% filter upper | replace('A', 'b') %}a{{ 'c' }}{% endfilter %}",
    "{% generation %}a{% set b = 1 %}{% endgeneration %}{{ b }}",
    "{% macro f(a, b=a ~ '!', c=3) %}{{ a, b, c }}{% endmacro %}{{ f(1) }}{{ f(1, c=5) }}{{ f(b=2, a=1) }}{{ f() }}",
    "{% macro f(n) %}{{ n }}{% if n %}{{ f(n - 1) }}{% endif %}{% endmacro %}{{ f(60) | length }}{{ f(2) + 'x' }}",
    "{% macro f() %}{{ a }}{{ x }}{{ g() }}{% endmacro %}{% macro g() %}g{% endmacro %}{% set a = 1 %}"
    "{% for x in xs %}{% set a = 2 %}{{ f() }}{% endfor %}",
    "{% set ns = namespace() %}{% for x in xs %}{% macro f() %}{{ x }}{% endmacro %}{% set ns.f = f %}"
    "{{ ns.f() }}{% endfor %}",
    "{% if false %}{{ 1 | no_such_filter }}{{ 1 is no_such_test }}{% endif %}ok",
    "a{# {{ b }} \n #}c { d } {{ '{{' }} %} #} }}{#-#} e",
    "a\r\n  {% if 1 %}\r\nb\r{{ 'c\r\nd' }}\r\n{% endif %}\r\ne\r\n",
    "a\0{{ '\0' | length }}{{ 'a\\\nb' }}\n\n",
    "{{\n  xs\n  | length\n}}{{{'a': {'b': 1}}}}{{1-1}}{{ 1 -}} {{+ 1 }}{%set é=1%}{{é}}",
]

REFUSED = r"""
{{ missing.x }}
{{ missing[0] }}
{{ missing[1:] }}
{{ missing() }}
{{ missing + 'a' }}
{{ 'a' + missing }}
{{ 'a' + none }}
{{ 'a' + 1 }}
{{ 'a' + d }}
{{ xs + (1,) }}
{{ 1 < 'a' }}
{{ none < 1 }}
{{ missing > 1 }}
{{ -'a' }}
{{ 1 / 0 }}
{{ 1 % 0 }}
{{ 1 in 'a' }}
{{ 'a' in none }}
{{ none | length }}
{{ xs | select | length }}
{{ xs | select | tojson }}
{{ missing | tojson }}
{{ missing | int }}
{{ 'a' | items | list }}
{{ xs[::0] }}
{{ xs.append(1) }}
{{ d.update({}) }}
{{ s.split('') }}
{{ s.startswith(1) }}
{{ s.replace('a') }}
{{ '{'.format(1) }}
{{ '{} {}'.format(1) }}
{{ s | trim(1, 2) }}
{{ d | tojson(colour=1) }}
{{ [1, 'a'] | sort }}
{{ range(100001) | length }}
{{ range(1, 2, 0) | length }}
{{ 1 | no_such_filter }}
{{ 1 is no_such_test }}
{{ xs | map('no_such_filter') | list }}
{{ raise_exception('no') }}
{% for x in none %}{% endfor %}
{% for a, b in [xs] %}{% endfor %}
{% set a, b = [1] %}
{% set d.b = 2 %}
{% set true = 2 %}
{% macro f(a) %}{% endmacro %}{{ f(1, 2) }}
{% macro f(a) %}{% endmacro %}{{ f(b=2) }}
{% macro f(a) %}{% endmacro %}{{ f(1, a=2) }}
{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}
{% break %}
{% include 'a' %}
{% do xs.append(1) %}
{% if 1 %}
{% if 1 %}{% endfor %}
{% if 1 %}{% else %}{% else %}{% endif %}
{% endif %}
{# a
{{ 1
{{ 'a }}
{{ }}
{{ 1 2 }}
{{ (1 }}
{{ [1 2] }}
{{ 1 + }}
{{ a ? b }}
{{ '\x4' }}
{{ 1 %}
""".strip().splitlines()

# Jinja has these, and no published chat template needs them. Each must be an error, not a different prompt.
LEFT_OUT = r"""
{{ 0x1f }}
{{ 1_000 }}
{{ '\101' }}
{{ 2 ** 3 }}
{{ 7.5 // 2 }}
{{ '%s' % 1 }}
{{ '{0}'.format(1) }}
{{ [1] < [2] }}
{{ xs.index(1) }}
{{ s.find('l') }}
{{ s.split(none, 1) }}
{{ s.startswith('é', 2) }}
{{ s | escape }}
{{ 1 is odd }}
{{ xs is sameas xs }}
{{ d.keys() }}
{{ {1: 2} | tojson }}
{{ people | map(attribute='pet', default=1) | list }}
{{ range(*xs[1:]) | list }}
{% for x in xs %}{{ loop.revindex }}{% endfor %}
{% for x in xs %}{% else %}{% endfor %}
{% for x in xs recursive %}{% endfor %}
{% macro f() %}{{ varargs }}{% endmacro %}{{ f(1) }}
{% with a = 1 %}{% endwith %}
{% raw %}{% endraw %}
""".strip().splitlines()


def check_all(folder, templates):
    for template in templates:
        expected = theirs(template, GREETING)
        assert expected is not None, f"the reference refuses {template}"
        assert ours(folder, template, GREETING) == expected, template


@pytest.mark.filterwarnings("ignore:invalid escape sequence")
def test_expressions(folder):
    check_all(folder, ["{{ " + line + " }}" for line in EXPRESSIONS])


def test_statements(folder):
    check_all(folder, STATEMENTS)


def test_white_space_around_every_kind_of_tag(folder):
    tags = [f"{{%{a} set x = 1 {b}%}}" for a in ("", "-", "+") for b in ("", "-", "+")]
    tags += [f"{{#{a} note {b}#}}" for a in ("", "-", "+") for b in ("", "-", "+")]
    tags += [f"{{{{{a} 1 {b}}}}}" for a in ("", "-", "+") for b in ("", "-")]
    gaps = ["", " \t", "\n", "\n\n  ", " \n", "\n\u3000", "\n a "]
    check_all(folder, [" " + "".join(f"{tag}{gap}{other}{gap}" for gap in gaps for other in tags) for tag in tags])


def test_what_the_reference_refuses_is_refused(folder):
    for template in REFUSED:
        assert theirs(template, GREETING) is None, f"the reference accepts {template}"
        assert ours(folder, template, GREETING) is None, template


def test_what_is_left_out_is_refused(folder):
    for template in LEFT_OUT:
        assert theirs(template, GREETING) is not None, f"the reference refuses {template}"
        assert ours(folder, template, GREETING) is None, template


# ---- Published templates ----

PARAMETERS = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "description": "Its name", "enum": ["Köln", "L'Aquila"]},
        "days": {"type": "integer", "description": "How many", "default": 1, "minimum": 0.0},
        "hours": {"type": "array", "description": "Which", "items": {"type": "number"}},
        "where": {"type": "object", "description": "A point", "properties": {"north": {"type": "boolean"}}},
    },
    "required": ["city"],
}
TOOLS = [
    {"type": "function", "function": {"name": "wind", "description": "km/h < 30 für Kähne", "parameters": PARAMETERS}},
    {"type": "function", "function": {"name": "now", "description": "", "parameters": {"properties": {}}}},
]


def say(role, content, **more):
    return {"role": role, "content": content, **more}


def call(number, name, arguments):
    return {"id": f"call0000{number}", "type": "function", "function": {"name": name, "arguments": arguments}}


ARGUMENTS = {"city": 'K"öln\n', "days": 2, "hours": [1.0, 1e-7], "where": {"north": True, "x": None}}
CHATS = [
    [say("user", " Héllo 🦩\n")],
    [say("system", "Be brief. /no_think"), say("user", "One"), say("assistant", "Two\n"), say("user", "Three")],
    [say("user", "2+2?"), say("assistant", "<think>\nAdd.\n</think>\n\n4"), say("user", "3+3?"), say("assistant", "6")],
    [
        say("user", "2+2?"),
        say("assistant", "4", reasoning_content="\nAdd.\n", thinking="\nAdd.\n"),
        say("user", "Why?"),
    ],
    [say("user", "Wind?"), say("assistant", "", tool_calls=[call(1, "wind", ARGUMENTS)]), say("tool", "12")],
    [
        say("system", "Use tools."),
        say("user", "Wind, and the time?"),
        say("assistant", "Asking.", tool_calls=[call(1, "wind", ARGUMENTS), call(2, "now", {})]),
        say("tool", '{"speed": 12}', tool_call_id="call00001"),
        say("tool", "noon", tool_call_id="call00002"),
        say("assistant", "Calm.", reasoning_content="It is low.", thinking="It is low."),
        say("user", "Thanks"),
    ],
    [say("user", "One"), say("system", "Out of place")],
]
SWITCHES = [{}, {"enable_thinking": False}, {"enable_thinking": True, "preserve_thinking": True}]
SWITCHES += [{"preserve_thinking": False, "reasoning_effort": "low"}]


def requests():
    for chat in CHATS:
        for i, switches in enumerate(SWITCHES):
            kwargs = {"date_string": "1 Jan 2030", **switches}
            request = {"messages": chat, "add_generation_prompt": i < 3, "chat_template_kwargs": kwargs}
            yield request | ({"tools": TOOLS} if i % 2 == 0 else {})


def with_calls_as_text(request):
    """DeepSeek's templates want a call's arguments as text. ponder finds that out by itself."""
    request = copy.deepcopy(request)
    for message in request["messages"]:
        for each in message.get("tool_calls", []):
            each["function"]["arguments"] = json.dumps(each["function"]["arguments"], ensure_ascii=False)
    return request


def shows_all(prompt, messages):
    calls = [each["function"] for message in messages for each in message.get("tool_calls", [])]
    texts = [message["content"].split("</think>")[-1].removesuffix("/no_think").strip() for message in messages]
    return all(text in prompt for text in texts) and (not calls or "öln" in prompt.split("Wind")[-1])


def published_templates():
    found = {path.name: path.read_text() for path in sorted(SHARED.glob("templates/*.jinja"))}
    for path in sorted(SHARED.glob("tokenizers/*/tokenizer_config.json.gz")):
        found[path.parent.name] = json.loads(gzip.decompress(path.read_bytes())).get("chat_template")
    return [pytest.param(template, id=name) for name, template in found.items() if template]


@needs_shared
@pytest.mark.parametrize("template", published_templates())
def test_published_template(folder, template):
    rendered = 0
    for request in requests():
        if "<｜tool▁sep｜>" in template:  # it shows no tools, so ponder describes them: see test_family_prompts.py
            request.pop("tools", None)
        expected = theirs(template, with_calls_as_text(request) if "<｜tool▁sep｜>" in template else request)
        if expected is not None and shows_all(expected, request["messages"]):  # else see test_conversations.py
            assert ours(folder, template, request) == expected, request
            rendered += 1
    assert rendered >= 12
