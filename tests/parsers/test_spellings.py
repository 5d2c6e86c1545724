import pytest

from tokentape.parsers.spellings import LOOKAHEAD, spellings


@pytest.mark.parametrize(
    ("regex", "expected"),
    [
        (r"^<\|a\|>\x21\u2581\n$", ["<|a|>!▁\n"]),
        (r"(?s)<(?:a|b)c?>", ["<ac>", "<a>", "<bc>", "<b>"]),
        (r"['\"]{1}x{}", ["'x{}", '"x{}']),
        (r"a\s*b[ \n]+?c\n{2,}", ["a\nb c\n\n"]),
        (r"(?P<name>[^)|]+):(?P<i>\d+)/(?P<j>.*)\d{1,3}\w+", ["{name}:{n}/{word}{n}{word}"]),
        (r"a(?=(b|.)*)|c", ["a" + LOOKAHEAD, "c"]),
    ],
)
def test_a_simple_pattern_is_spelled_out(regex, expected):
    assert spellings(regex) == expected


@pytest.mark.parametrize(
    "regex",
    [".", "a+", "a{2}", "[a-z]", "[^a]", r"\S", "(?!a)", "(?<=a)", r"(a)\1", "(", "(" * 5000],
    ids=lambda regex: regex[:9],
)
def test_anything_else_is_refused(regex):
    with pytest.raises(ValueError, match=r"only|not a regular expression"):
        spellings(regex)
