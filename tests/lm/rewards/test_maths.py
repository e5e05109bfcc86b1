from concurrent.futures import ThreadPoolExecutor

import pytest

from keel.lm.rewards.maths import equivalent


@pytest.mark.parametrize(
    ("completion", "answer", "expected"),
    [
        (r"So it is $\boxed{0.5}$.", r"\frac{1}{2}", 1),
        ("She has 3 left, and earns 1,200 dollars.", "1200", 1),
        ("6 * 3 = 18\n#### 18", "She sells 9 eggs.\n#### 18", 1),
        (r"\boxed{(3, \pi/2)}", r"\left( 3, \frac{\pi}{2} \right)", 1),
        (r"\boxed{\text{Evelyn}}", r"\text{Evelyn}", 1),
        ("The answer is 4", 4, 1),
        (r"<think>\boxed{4}</think>It is 5", "4", 0),
        (r"\boxed{19}", "18", 0),
        ("I cannot say.", "18", 0),
        ("", "18", 0),
    ],
)
def test_final_answers_are_compared_by_value(completion, answer, expected):
    assert equivalent(completion, answer) == expected


def test_it_grades_from_any_thread():
    with ThreadPoolExecutor() as pool:
        assert pool.submit(equivalent, r"\boxed{42}", "42").result() == 1


def test_an_unreadable_reference_is_an_error_and_not_a_wrong_answer():
    with pytest.raises(ValueError, match="no number or expression"):
        equivalent("4", "see the back page")
