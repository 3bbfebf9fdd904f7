"""How the result is found in a completion."""

from decimal import Decimal

import pytest

from longstride.bench.gsm8k import final_number


@pytest.mark.parametrize(
    ("completion", "number"),
    [
        ("3 + 4 = 7\n#### 7\nThat took 2 steps.", "7"),
        ("#### $1,234.50", "1234.5"),
        ("#### -3", "-3"),
        ("#### 1. Add them\n2 + 3 = 5\n#### Step 2\nSo 10 eggs.", "10"),
        ("So \\boxed{\\$70{,}000} in 2 years", "70000"),
        ("It costs **$18.00**.", "18"),
        ("She has 10-4", "4"),
        ("It falls to \u22125 degrees", "-5"),
        ("The sizes are 1,2,3", "3"),
        ("It is .5", "0.5"),
        ("#### 4</think>It is 6.", "6"),
    ],
)
def test_the_marked_number_counts_or_else_the_last(completion, number):
    assert final_number(completion) == Decimal(number)


def test_a_completion_may_have_no_number():
    assert final_number("No idea.") is None
