import pytest
from hypothesis import given
from hypothesis import strategies as st

import tiny
from keel import UserError
from keel.lm.tasks.chat import Chat
from tiny import BOS, END, START

CHAT, BASE = Chat(tiny.tokenizer(), []), Chat(tiny.tokenizer(None), [])


def user(text):
    return [{"role": "user", "content": text}]


def ids(text):
    return CHAT.tokenizer.convert_tokens_to_ids(list(text.replace(" ", "Ġ").replace("\n", "Ċ")))


def test_there_is_one_bos_though_template_and_tokenizer_each_add_one():
    assert CHAT.encode(user("hi")) == [BOS, START, *ids("uhi"), END, START, *ids("a")]


def test_a_reply_ends_as_the_template_ends_it():
    assert CHAT.encode_reply(user("hi"), "yes") == [*ids("yes"), END]


def test_a_reply_never_merges_with_the_last_token_of_its_prompt():
    assert CHAT.encode_reply(user("hi"), "by") == [*ids("by"), END]


def test_a_base_model_gets_plain_text():
    messages = [{"role": "system", "content": "S"}, *user("Q:")]
    assert BASE.encode(messages) == [BOS, *ids("S\n\nQ:")]
    assert BASE.encode_reply(messages, "x") == [*ids(" x"), END]


@given(st.lists(st.sampled_from(["<|end|>", "<|start|>", "<|", "x", "é", " "]), max_size=6).map("".join))
def test_control_tokens_in_a_message_stay_text(text):
    tokens = CHAT.encode(user(text))
    assert [token for token in tokens if token <= END] == [BOS, START, END, START]
    assert CHAT.decode(tokens) == f"u{text}a"
    assert CHAT.encode_reply(user("?"), text).count(END) == 1


def test_thinking_is_off_unless_asked_for():
    words = tiny.tokenizer(tiny.TEMPLATE + "{% if add_generation_prompt and enable_thinking %}<think>{% endif %}")
    assert [Chat(words, [], *flag).render(user("?")).endswith("<think>") for flag in ([], [True])] == [False, True]


def test_a_template_that_refuses_says_why():
    words = tiny.tokenizer("{% if messages[0].role == 'system' %}{{ raise_exception('no system role') }}{% endif %}")
    with pytest.raises(UserError, match="no system role"):
        Chat(words, []).encode([{"role": "system", "content": "S"}])
