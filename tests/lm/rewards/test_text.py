import pytest

from keel.lm.rewards import structured, text


@pytest.mark.parametrize(
    ("completion", "answer", "expected"),
    [
        (" Billing\n", "billing", 1),
        ("<think>sales?</think>\nbilling", "billing", 1),
        ("sales?</think>billing", "billing", 1),
        ("<think>billing", "billing", 0),
        ("billing.", "billing", 0),
        ("7", "007", 0),
        ("7", 7, 1),
        ("false", False, 1),
        ("b", ["a", "b"], 1),
    ],
)
def test_exact_ignores_thinking_case_and_outer_space_and_nothing_else(completion, answer, expected):
    assert text.exact(completion, answer) == expected


@pytest.mark.parametrize(
    ("completion", "answer", "expected"),
    [
        ("It is Paris.", "paris", 1),
        ("I do not know", "no", 0),
        ("142", "42", 0),
        ("42.5", "42", 0),
        ("1,042", "042", 0),
        ("It is 42.", "42", 1),
        ("use c++ here", "C++", 1),
        ("首都是北京市", "北京", 1),
        ("<think>paris</think>Rome", "paris", 0),
    ],
)
def test_contains_takes_whole_words_and_numbers(completion, answer, expected):
    assert text.contains(completion, answer) == expected


@pytest.mark.parametrize(
    ("completion", "expected"),
    [
        ("b", 1),
        ("(B)", 1),
        ("B) Paris", 1),
        ("A good guess. The answer is **B**.", 1),
        (r"\boxed{B}", 1),
        ("The answer is B or C", 0),
        ("A) Rome\nB) Paris", 0),
        ("Because", 0),
        ("Answer: C", 0),
    ],
)
def test_choice_needs_one_clear_pick(completion, expected):
    assert text.choice(completion, "B") == expected


def test_regex_matches_and_compares_its_last_group():
    assert text.regex("id 123", pattern=r"\d{3}") == 1
    assert text.regex("id 12", pattern=r"\d{3}") == 0
    assert [text.regex("x=1, x=2", answer, pattern=r"x=(\d)") for answer in "12"] == [0, 1]
    assert text.regex("colour", "colou?r") == 1


def test_f1_counts_shared_words():
    assert text.f1("The cat sat down!", "a cat sat") == pytest.approx(0.8)
    assert text.f1("", "cat") == 0
    assert text.f1("dog", ["cat", "Dog"]) == 1


@pytest.mark.parametrize(
    ("completion", "expected"),
    [
        ("<think>a\nb</think>\n<answer>c</answer>\n", 1),
        ("<answer>c</answer><think>a</think>", 0),
        ("<think>a</think><answer>c</answer> more", 0),
        ("<think>a</think><answer>c</answer><answer>d</answer>", 0),
    ],
)
def test_format_wants_each_tag_once_in_order(completion, expected):
    assert text.tagged(completion) == expected


def test_length_is_a_half_at_its_scale():
    assert text.length("one two three", target=5, scale=2, unit="words") == 0.5
    assert text.length("") == 1


@pytest.mark.parametrize(
    ("completion", "expected"),
    [('{"n": 1}', 1), ('{"n": "1"}', 0), ('{"n": NaN}', 0), ('Here: {"n": 1}', 0), ("{}", 0)],
)
def test_json_schema(completion, expected):
    schema = {"type": "object", "properties": {"n": {"type": "number"}}, "required": ["n"]}
    assert structured.json_schema(completion, schema=schema) == expected
