"""From tokens to text, and from text to reasoning and tool calls."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizerFast

import fusequant as fq
from fusequant.models.serving.detokenizer import Detokenizer
from fusequant.models.serving.http.choices import token_bytes
from fusequant.models.serving.parsing import ResponseFormat
from tests.models.tiny import byte_tokenizer

BYTES = byte_tokenizer()
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": {"properties": {"days": {"type": "integer"}}}}}]
ARGUMENTS = '{"city": "Köln", "days": 2}'


def pieces(tokenizer, tokens, stops=(), context=()):
    text, found = Detokenizer(tokenizer, {}, stops, context), []
    for index, token in enumerate(tokens, 1):
        found += [] if text.stopped else [text.add(token, index == len(tokens))]
    return found


@given(st.lists(st.integers(0, 255), min_size=1, max_size=30))
def test_the_pieces_add_up_to_the_whole_even_in_broken_utf8(tokens):
    assert "".join(pieces(BYTES, tokens)) == BYTES.decode(tokens)


@given(st.text("abé😀", min_size=1, max_size=20), st.text("abé😀", min_size=1, max_size=3))
def test_no_part_of_a_stop_string_is_shown(text, stop):
    assert "".join(pieces(BYTES, BYTES.encode(text), [stop, "never"])) == text.partition(stop)[0]


def test_sentencepiece_s_spaces_and_bytes():
    backend = Tokenizer(models.WordLevel({"▁a": 0, "▁b": 1, "<0xC3>": 2, "<0xA9>": 3}))
    steps = decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)
    backend.decoder = decoders.Sequence(list(steps))
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend)
    assert pieces(tokenizer, [0, 1, 2, 3]) == ["a", " b", "", "é"]
    assert pieces(tokenizer, [1], context=[0]) == [" b"]
    assert b"".join(token_bytes(tokenizer, token) for token in range(4)) == " a bé".encode()
    assert b"".join(token_bytes(BYTES, token) for token in BYTES.encode(" é😀")) == " é😀".encode()


def parsed(tokenizer, answer, prompt="", tools=TOOLS):
    """The same a character at a time as all at once."""
    results = []
    for parts in (list(answer), [answer]):
        parser = ResponseFormat(tokenizer).parser(prompt, tools)
        deltas = [parser.feed(part, index == len(parts)) for index, part in enumerate(parts, 1)]
        calls = [(call.name, json.loads(call.arguments)) for delta in deltas for call in delta.tool_calls]
        results.append(("".join(d.reasoning for d in deltas), "".join(d.content for d in deltas).rstrip(), calls))
    assert results[0] == results[1]
    return results[0]


V3_CALL = f"<｜tool▁call▁begin｜>function<｜tool▁sep｜>f\n```json\n{ARGUMENTS}\n```<｜tool▁call▁end｜>"
V31_CALL = f"<｜tool▁call▁begin｜>f<｜tool▁sep｜>{ARGUMENTS}<｜tool▁call▁end｜>"
KIMI_CALL = f"<|tool_call_begin|>functions.f:0<|tool_call_argument_begin|>{ARGUMENTS}<|tool_call_end|>"
GLM_PAIRS = "<arg_key>city</arg_key>\n<arg_value>Köln</arg_value>\n<arg_key>days</arg_key>\n<arg_value>2</arg_value>"
CODER_PAIRS = "<parameter=city>\nKöln\n</parameter>\n<parameter=days>\n2\n</parameter>"
NAMED = f'{{"name": "f", "arguments": {ARGUMENTS}}}'


@pytest.mark.parametrize(
    ("calls", "count"),
    [
        pytest.param(f"<｜tool▁calls▁begin｜>{V3_CALL}\n{V3_CALL}<｜tool▁calls▁end｜>", 2, id="DeepSeek-V3"),
        pytest.param(f"<｜tool▁calls▁begin｜>{V31_CALL * 2}<｜tool▁calls▁end｜>", 2, id="DeepSeek-V3.1"),
        pytest.param(f"<|tool_calls_section_begin|>{KIMI_CALL * 2}<|tool_calls_section_end|>", 2, id="Kimi"),
        pytest.param(f"\n<tool_call>f\n{GLM_PAIRS}\n</tool_call>" * 2, 2, id="GLM"),
        pytest.param(f"<tool_call>\n<function=f>\n{CODER_PAIRS}\n</function>\n</tool_call>", 1, id="Qwen3-Coder"),
        pytest.param(f"\n<tool_call>\n{NAMED}\n</tool_call>" * 2, 2, id="Qwen"),
        pytest.param(f"<|tool_call|>[{NAMED}, {NAMED}]", 2, id="Granite"),
        pytest.param(f'{{"name": "f", "parameters": {ARGUMENTS}}}', 1, id="Llama"),
    ],
)
def test_each_family_s_tool_calls(calls, count):
    tokenizer, answer = byte_tokenizer(f"tools </think> {calls}"), f"<think>\nHm.\n</think>\n\nOne moment.{calls}"
    assert parsed(tokenizer, answer) == ("Hm.", "One moment.", [("f", json.loads(ARGUMENTS))] * count)
    assert parsed(tokenizer, answer, tools=[]) == ("Hm.", f"One moment.{calls}", [])


def test_granite_s_call_without_its_bars():
    assert parsed(byte_tokenizer("<|tool_call|>"), f"<tool_call>[{NAMED}]") == ("", "", [("f", json.loads(ARGUMENTS))])


def test_reasoning_may_begin_in_the_prompt_but_not_within_the_content():
    tokenizer = byte_tokenizer("</think>")
    assert parsed(tokenizer, "a</think>b", "<assistant><think>\n") == ("a", "b", [])
    assert parsed(tokenizer, "cut off", "<think>") == ("cut off", "", [])
    assert parsed(tokenizer, "Write <think>a</think>") == ("", "Write <think>a</think>", [])


@pytest.mark.parametrize("call", ['{"name": "f", "argu', "{oops}</tool_call> and on", '{"a": 1}</tool_call>'])
def test_a_call_that_can_t_be_read_stays_content(call):
    parser, answer = ResponseFormat(byte_tokenizer("tools <tool_call>")).parser("", TOOLS), f"So.<tool_call>{call}"
    deltas = [parser.feed(part, index == len(answer)) for index, part in enumerate(answer, 1)]
    assert "".join(delta.content for delta in deltas) == answer and not any(delta.tool_calls for delta in deltas)


def test_a_tokenizer_s_own_format_comes_first_and_an_unknown_one_is_refused():
    tokenizer = byte_tokenizer("tools")
    with pytest.raises(fq.FuseQuantError, match="unknown format"):
        ResponseFormat(tokenizer).check(TOOLS)
    calls = {"open": "[", "close": "]", "repeats": True, "content": "json", "transform": {"function": "{content}"}}
    fields = {"thinking": {"open": "(", "close": ")"}, "tool_calls": calls, "content": {}}
    tokenizer.response_template = {"start_anchor": "A:", "fields": fields}
    assert parsed(tokenizer, f"a)b[{NAMED}]", "(no) A:(") == ("a", "b", [("f", json.loads(ARGUMENTS))])
