"""The built-in rewards, called directly. tests/sandbox/test_local.py runs the code reward."""

import pytest

from rollyard import rewards


@pytest.mark.parametrize(
    ("text", "answer", "score"),
    [
        ("9 * 2 = 18\n#### 18\nCheck: 9 + 9, in 2 steps", "She sells 9.\n#### 18", 1),
        ("So she makes $1,250.00.", "1250", 1),
        ("\\boxed{1{,}250} in 3 days", "1,250", 1),
        ("The answer is 18 dollars in 7 days.", 18, 1),
        ("The answer is 9 + 9 = 18.", 18, 1),
        ("<think>The answer is 5</think>It is 7", "7", 1),
        ("<answer>-4</answer> 9", "-4", 1),
        ("It falls to -$4", "-4", 1),
        ("That is 10-4", "-4", 0),
        ("\\boxed{\\frac{1}{2}}", "0.5", 1),
        ("It is 3/4", "4", 0),
        ("Maybe 18, or 19", "18", 0),
        ("180", "18", 0),
        ("1200", "1.2E+03", 1),
        ("No idea", "18", 0),
        ("9" * 100_000, "18", 0),
    ],
    ids=range(16),
)
def test_gsm8k(text, answer, score):
    assert rewards.gsm8k(text=text, answer=answer) == score


@pytest.mark.parametrize(
    ("text", "answer", "score"),
    [
        ("So $\\boxed{0.5}$", "\\frac{1}{2}", 1),
        ("<answer>$(x+1)^2$</answer>", "Expand it: $\\boxed{x^2+2x+1}$", 1),
        ("The answer is $\\sqrt{8}$", "2\\sqrt{2}", 1),
        ("\\boxed{3}", "\\frac{1}{3}", 0),
        ("", "3", 0),
    ],
)
def test_math(text, answer, score):
    assert rewards.math(text=text, answer=answer) == score


@pytest.mark.parametrize(
    ("text", "answer", "exact", "overlap"),
    [
        ("I think <answer> The Eiffel tower. </answer>", {"target": ["Louvre", "Eiffel Tower"]}, 1, 1),
        ("tall Eiffel Tower", "Eiffel Tower", 0, 0.8),
        ("-1.5", "15", 0, 0),
        ("A", "A", 1, 1),
        ("", "A", 0, 0),
    ],
)
def test_exact_match_and_f1(text, answer, exact, overlap):
    assert (rewards.exact_match(text=text, answer=answer), rewards.f1(text=text, answer=answer)) == (exact, overlap)


@pytest.mark.parametrize("name", rewards.__all__)
def test_a_missing_answer_is_an_error_and_not_a_score(name):
    with pytest.raises(ValueError, match=r"no answer|no test cases"):
        getattr(rewards, name)(text="4", answer=None)


@pytest.mark.parametrize("answer", ["1 200", "1.234,5", "(2)", "2-", "two"])
def test_an_answer_that_could_be_misread_is_an_error(answer):
    with pytest.raises(ValueError, match="not one plain number"):
        rewards.gsm8k(text="2", answer=answer)
