import math

import pytest

from harness.core.text import describe_wrong_values


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        (
            (64, 1536, 0.312, 0.468, 1.5),
            "64 of 1,536 values are 1.5 times too large (expected 0.312, got 0.468).",
        ),
        ((9, 9, -2.0, -1.98, 0.99), "9 of 9 values are 1% too small (expected -2, got -1.98)."),
        ((9, 9, 2.0, 0.0, 0.0), "9 of 9 values are wrong (expected 2, got 0)."),
        ((1, 1, 1.0, 1.000012), "1 of 1 value is wrong (expected 1, got 1.000012)."),
        ((1, 5, 1.0, math.nan), "1 of 5 values is wrong (expected 1, got nan)."),
        (
            (1, 5, 2**53 + 1, 2**53),
            "1 of 5 values is wrong (expected 9007199254740993, got 9007199254740992).",
        ),
    ],
)
def test_an_error_is_told_with_enough_digits_to_see_it(arguments, text):
    assert describe_wrong_values(*arguments) == text
