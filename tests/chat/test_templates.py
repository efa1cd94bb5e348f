"""Conversations under 108 real templates. transformers' rendering is the oracle."""

import functools
import json
import re

import pytest
from llguidance import LLMatcher, LLTokenizer
from transformers.utils.chat_template_utils import render_jinja_template

from chatting import REAL_TEMPLATES, TEMPLATES, call, say, tokenizer_of, tool
from helpers import GRANITE_3, GRANITE_4, SMOLLM3
from microengine import SamplingParams, StructuredOutputsParams, ToolCall
from microengine.chat.encoder import ChatEncoder, ChatOptions
from microengine.chat.grammar import reply_grammar
from microengine.chat.parser import Reasoning, ReplyParser
from microengine.chat.repairs import as_parts
from microengine.chat.reply import ReplyPlan
from microengine.chat.tools import ToolChoice, read_tools
from microengine.outputs import join_calls
from microengine.text.tokenizer import Tokenizer
from tiny_checkpoints import make_tokenizer

PROPERTIES = {
    "count": {"type": "integer", "description": "how many"},
    "flags": {"type": "array", "items": {"type": "boolean"}, "description": "which"},
    "pier": {"type": "string", "description": "where"},
    "zip": {"type": "string", "description": "digits"},
}
SCHEMA = {"type": "object", "properties": PROPERTIES, "required": ["pier"]}
TOOLS = [tool("get_tide", SCHEMA, description="Finds the tide.")]
ARGUMENTS = {"count": 3, "flags": [True, False], "pier": "  north <b> é", "zip": "10"}
WITH_TOOLS = ChatOptions(tools=read_tools(TOOLS))

ASK = say("user", "When is high tide?")
CALL = say("assistant", None, tool_calls=[call("get_tide", json.dumps(ARGUMENTS))])
RESULT = say("tool", "At noon.", tool_call_id="call_1")
PAIR = [call("get_tide", {"pier": "east"}, "a"), call("get_tide", {"pier": "west"}, "b")]
CONVERSATIONS = {
    "an agent's": [
        say("system", "Be brief."),
        say("developer", "Use metres."),
        ASK,
        CALL,
        RESULT,
        say("user", "And low tide?"),
    ],
    "text beside two calls": [
        ASK,
        say("assistant", "Let me look.", tool_calls=PAIR),
        say("tool", "At one.", tool_call_id="a"),
        say("tool", "At two.", tool_call_id="b"),
        say("assistant", "It differs."),
        say("user", "Why so?"),
    ],
    "a later system turn": [ASK, say("assistant", "Soon."), say("system", "Be exact."), ASK],
    "repeated roles": [
        say("assistant", "Ahoy."),
        ASK,
        say("user", "Today."),
        say("user", "Quick."),
    ],
    "parts": [
        say("system", [{"type": "text", "text": "Be brief."}]),
        say("user", [{"type": "text", "text": "First part."}, {"type": "text", "text": "Second."}]),
    ],
}

NEEDS_PARTS = {"idefics2", "idefics3", "llava_next", "smolvlm"}
every_template = pytest.mark.parametrize("name", TEMPLATES)


@functools.cache
def tokenizer():
    pretrained = make_tokenizer()
    pretrained.bos_token = "<|endoftext|>"
    return Tokenizer(pretrained)


@functools.cache
def encoder(name):
    return ChatEncoder(tokenizer(), TEMPLATES.get(name, name))


def prompt(name, messages, options=WITH_TOOLS):
    return encoder(name).render(messages, options).text


def theirs(name, messages, add_generation_prompt=True, **keys):
    return tokenizer().pretrained.apply_chat_template(
        messages,
        chat_template=TEMPLATES[name],
        tokenize=False,
        add_generation_prompt=add_generation_prompt,
        **keys,
    )


def texts_of(messages):
    for message in messages:
        content = message["content"]
        if content:
            yield from [content] if isinstance(content, str) else [part["text"] for part in content]
        for each in message.get("tool_calls", ()):
            arguments = each["function"]["arguments"]
            yield arguments["pier"] if isinstance(arguments, dict) else "north"


def test_there_are_108():
    assert len(TEMPLATES) == 108


@pytest.mark.grid
@every_template
def test_every_text_is_kept(name):
    for messages in CONVERSATIONS.values():
        for options in (WITH_TOOLS, ChatOptions()):
            text = prompt(name, messages, options)
            wanted = [*texts_of(messages), *(["Finds the tide."] if options.tools else [])]
            assert [each for each in wanted if each not in text] == []


def whole_conversations():
    """Yields messages and tools. The brackets are ordinary text, though markers have them too."""
    code = say("user", "When? Is a[0] < b || <b>c</b> > [d]?")
    plain = [say("system", "Be brief."), ASK, say("assistant", "Soon."), code]
    looped = [
        ASK,
        say("assistant", "", tool_calls=PAIR[:1]),
        say("tool", "Noon.", tool_call_id="a"),
    ]
    for messages in (plain, plain[1:], [ASK]):
        yield messages, None
        yield messages, TOOLS
    yield looped, TOOLS


@pytest.mark.grid
@pytest.mark.parametrize("name", [*TEMPLATES, *REAL_TEMPLATES])
def test_the_ids_are_transformers_wherever_that_keeps_everything(name):
    own = tokenizer_of(name)
    chat = ChatEncoder(own)
    num_compared = 0
    for messages, tools in whole_conversations():
        if name in NEEDS_PARTS:
            messages = [each | {"content": as_parts(each["content"])} for each in messages]
        try:
            expected = own.pretrained.apply_chat_template(
                messages, tools=tools, add_generation_prompt=True
            )["input_ids"]
        except Exception:
            continue
        wanted = [*texts_of(messages), *(["Finds the tide."] if tools else [])]
        has_python_arguments = "{'pier': 'east'}" in own.decode(expected)  # it wants a string
        if all(each in own.decode(expected) for each in wanted) and not has_python_arguments:
            assert chat.encode(messages, ChatOptions(tools=read_tools(tools))) == expected
            num_compared += 1
    assert num_compared


@pytest.mark.parametrize("name", [*TEMPLATES, *REAL_TEMPLATES])
def test_a_repaired_conversation_keeps_the_templates_own_listing_of_tools(name):
    own = tokenizer_of(name)
    chat = ChatEncoder(own)
    ask = say("user", as_parts(ASK["content"])) if name in NEEDS_PARTS else ASK
    listed = own.pretrained.apply_chat_template([ask], tools=TOOLS, tokenize=False)
    listing = re.search(r".{,9}Finds the tide\..{,9}", listed)
    for messages in CONVERSATIONS.values():
        text = chat.render(messages, WITH_TOOLS).text
        assert ("You can call these functions" in text) == (listing is None)
        assert listing is None or listing[0] in text


UNKNOWN_FORM = (
    "{% if tools %}Tools: {{ tools | tojson }}{% endif %}"
    "{% set last = namespace(user=0) %}"
    "{% for m in messages %}{% if m.role == 'user' %}{% set last.user = loop.index %}{% endif %}"
    "{% endfor %}{% for m in messages %}<|im_start|>{{ m.role }}:"
    "{% if m.reasoning_content and loop.index > last.user %}"
    "<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content or '' }}"
    "{% for c in m.tool_calls or [] %}RUN {{ c.function.name }}"
    "{% for key, value in c.function.arguments.items() %} --{{ key }} {{ value }}{% endfor %}"
    "{% endfor %}<|im_end|>{% endfor %}"
)


def test_a_form_that_we_do_not_know_keeps_the_last_calls_reasoning():
    text = prompt(UNKNOWN_FORM, [ASK, CALL | {"reasoning_content": "I should look."}, RESULT])
    assert "<think>I should look.</think>RUN get_tide --count 3" in text
    assert "<|im_start|>tool:At noon." in text


def test_granite_3_has_its_own_tools_turn_and_form():
    rendered = ChatEncoder(tokenizer_of(GRANITE_3)).render([ASK, CALL, RESULT], WITH_TOOLS)
    assert "<|start_of_role|>tools<|end_of_role|>" in rendered.text
    assert '<|tool_call|>[{"name": "get_tide", "arguments": {"count": 3' in rendered.text
    assert rendered.form.name == "Granite 3"


@pytest.mark.parametrize(
    ("name", "found"),
    [
        (GRANITE_4, "form of Hermes; no reasoning markers; conversations need no repairs"),
        (GRANITE_3, "form of Granite 3; no reasoning markers; conversations are repaired if"),
        (SMOLLM3, "form of Hermes; reasoning from <think> to </think>; conversations are repaired"),
        ("gemma", "(the template shows no form that can be read)"),
    ],
)
def test_the_summary_says_what_was_found(name, found):
    assert found in ChatEncoder(tokenizer_of(name)).describe()


def test_the_schema_is_shown_where_there_are_tools_too():
    answer = StructuredOutputsParams(json={"title": "Tide table"})
    assert "Tide table" in prompt("qwen3", [ASK], WITH_TOOLS._replace(structured_outputs=answer))
    assert "Tide table" not in prompt("qwen3", [ASK], ChatOptions(structured_outputs=answer))


def teaches_a_form(name):
    """Whether the template writes a past call's arguments, given to it in any usual way."""
    for content in ("", None):
        for arguments in ({"pier": "north"}, '{"pier": "north"}'):
            turn = say("assistant", content, tool_calls=[call("get_tide", arguments)])
            try:
                (text,), _ = render_jinja_template(
                    [[ASK, turn]], TOOLS, chat_template=TEMPLATES[name], bos_token="", eos_token=""
                )
                if "north" in text:
                    return True
            except Exception:
                continue
    return False


def said_by_template(name, turn):
    """Returns a prompt's plan, and the reply that the template writes after it."""
    options = WITH_TOOLS._replace(thinks=True, tool_choice=ToolChoice(mode="required"))
    rendered = encoder(name).render([ASK], options)
    plan = ReplyPlan(rendered, options, frozenset())
    whole = prompt(name, [ASK, turn], options._replace(add_generation_prompt=False))
    return plan, whole.removeprefix(rendered.text), whole.startswith(rendered.text)


@every_template
def test_a_call_that_the_template_renders_is_parsed_back_and_fits_the_grammar(name):
    assert (encoder(name)._templates["default"].form is not None) == teaches_a_form(name)
    plan, reply, follows_prompt = said_by_template(name, CALL | {"reasoning_content": "Hm."})
    expected = plan.parser_config(SamplingParams())
    if not follows_prompt:  # the history lacks the thought that the prompt opens or closes
        expected.is_thinking = False
        reply = reply.rpartition(ASK["content"])[2]
    pieces = ReplyParser(expected).push(reply, last=True)
    (parsed,) = join_calls(piece for piece in pieces if isinstance(piece, ToolCall))
    assert (parsed.name, json.loads(parsed.arguments)) == ("get_tide", ARGUMENTS)
    if follows_prompt:
        reasoning = "".join(piece.text for piece in pieces if isinstance(piece, Reasoning))
        assert reasoning == ("Hm." if "Hm." in reply else "")

    form = expected.form
    start = reply.index(form.opening + form.heads[0].replace("{name}", "get_tide"))
    expected.thought = None
    grammar = reply_grammar(expected, plan.tools, plan.choice, None, may_think=False)
    matcher = LLMatcher(LLTokenizer("byte"), grammar, log_level=0)
    text = reply[start:].replace("'", '"').replace("True", "true").replace("False", "false")
    taken = text.encode()[: matcher.try_consume_tokens(list(text.encode()))].decode()
    ending = form.ending if form.ending in reply else ""  # R1 ends only a run of several calls
    assert "10" in taken and (form.closing + ending).strip() in taken


@every_template
def test_an_agents_history_stays_the_start_of_its_prompt(name):
    messages = [say("system", "Be brief."), ASK]
    for turn in range(3):
        earlier = prompt(name, messages)
        ids = f"call_{turn}"
        messages += [
            say("assistant", None, tool_calls=[call("get_tide", {"pier": f"p{turn}"}, ids)]),
            say("tool", f"Result {turn}.", tool_call_id=ids),
        ]
        last_text = messages[-3]["content"]
        assert prompt(name, messages).startswith(earlier[: earlier.rindex(last_text)])


@pytest.mark.parametrize("name", ["idefics3", "llava_next"])
def test_a_string_under_a_template_that_loops_over_parts(name):
    parts = [{"type": "text", "text": "Hello"}]
    assert prompt(name, [say("user", "Hello")], ChatOptions()) == theirs(name, [say("user", parts)])


def test_tools_go_into_the_first_user_turn_where_a_system_turn_raises():
    first, _ = prompt("gemma", [ASK]).split("<end_of_turn>")
    assert first.index("<start_of_turn>user") < first.index("get_tide") < first.index("high tide")


@pytest.mark.parametrize("given", ["reasoning_content", "reasoning"])
@pytest.mark.parametrize("name", ["gemma4", "gptoss", "qwen3", "lfm2_2_5", "laguna"])
def test_past_reasoning_goes_under_the_key_that_the_template_reads(name, given):
    assert "I should look." in prompt(name, [ASK, CALL | {given: "I should look."}, RESULT])


def test_a_template_that_reads_only_reasoning():
    template = "{% for m in messages %}{{ m.reasoning }}|{{ m.content }};{% endfor %}"
    messages = [ASK, say("assistant", "Soon.", reasoning_content="Hm.")]
    assert "Hm.|Soon." in prompt(template, messages, ChatOptions())


@pytest.mark.parametrize("arguments", ['{"pier": "nor', '["nor"]', '{"nor": NaN}'])
@pytest.mark.parametrize("name", ["smollm2", "qwen3_5_think", "deepseekv3", "gemma4"])
def test_a_past_call_that_broke_off(name, arguments):
    broken = say("assistant", None, tool_calls=[call("get_tide", arguments)])
    assert "nor" in prompt(name, [ASK, broken, RESULT]).partition("high tide")[2]


@pytest.mark.parametrize("name", ["gptoss", "gemma4", "qwen3_coder", "llama3_1"])
def test_a_tool_that_has_only_a_name(name):
    assert "ping" in prompt(name, [ASK], ChatOptions(tools=read_tools([tool("ping")])))


def test_documents_reach_the_prompt_whether_or_not_the_template_reads_them():
    documents = [{"title": "Tides", "text": "They turn."}]
    reading = "{% for d in documents or [] %}[{{ d.text }}]{% endfor %}{{ messages[0].content }}"
    for options in (
        ChatOptions(documents=documents),
        ChatOptions(variables={"documents": documents}),
    ):
        assert prompt(reading, [ASK], options) == "[They turn.]When is high tide?"
        assert "They turn." in prompt("smollm2", [ASK], options)


def test_reasoning_effort_reaches_a_template_that_takes_it():
    assert "Reasoning: low" in prompt("gptoss", [ASK], ChatOptions(reasoning_effort="low"))
    off = ChatOptions(reasoning_effort="none")
    assert prompt("qwen3", [ASK], off) == theirs("qwen3", [ASK], enable_thinking=False)
    for name in TEMPLATES:
        assert "high tide" in prompt(name, [ASK], ChatOptions(reasoning_effort="minimal"))


def test_ids_are_shortened_for_a_template_that_insists():
    insists = (
        "{% for m in messages if m.role == 'tool' and m.tool_call_id | length != 9 %}"
        "{{ raise_exception('nine') }}{% endfor %}"
    )
    text = prompt(insists + TEMPLATES["mistral_large_4"], [ASK, CALL, RESULT])
    assert "[TOOL_CALLS]get_tide[ARGS]" in text


def test_a_template_that_loses_text_however_it_is_given_is_refused():
    with pytest.raises(ValueError, match="leaves some of their text out"):
        prompt("{{ messages[-1].content }}", [ASK, say("assistant", "Soon."), ASK], ChatOptions())
