import re
from itertools import product

import pytest

from longstride.engine.protocol import ReasoningState
from longstride.errors import RequestError
from tests.frontend.grammar.harness import GrammarHarness, accepts

# A rule that is never used. Its recursion makes each character of the grammar a lexeme.
RECURSION = '\nunused ::= "(" unused ")" | "x"'


@pytest.fixture(scope="module")
def harness(tokenizer):
    return GrammarHarness(tokenizer)


def short_texts(alphabet):
    for length in range(4):
        for characters in product(alphabet, repeat=length):
            yield "".join(characters)


@pytest.mark.parametrize("recursion", ["", RECURSION])
@pytest.mark.parametrize(
    ("grammar", "pattern", "alphabet"),
    [
        ('root ::= num "1"\nnum ::= [0-9]+', "[0-9]+1", "01"),
        ('root ::= ("a" | "abc") "b"*', "(a|abc)b*", "abc"),
        ('root ::= "a"{2} | "b"{1,2} | "c"{2,} | "a"{0} ""* | "b"+{0}', "aa|bb?|cc+|", "abc"),
        ('root ::= | " " | . "a"', "| |.a", " \na"),
        (r'root ::= [^\]a-c] "\u00e9" | "\x2F\"" | [/-]', '[^]a-c]é|/"|[/-]', ']é/"-'),
        (
            '\ufeff# note\r\nroot ::= Start start # "x"\r\nStart ::= (\r\n "a"\r\n | "#")\r\nstart ::= "b"?',
            "[a#]b?",
            "a#b",
        ),
    ],
)
def test_a_grammar_allows_what_the_same_regex_matches(harness, recursion, grammar, pattern, alphabet):
    for text in short_texts(alphabet):
        matches = re.fullmatch(pattern, text, re.DOTALL) is not None
        assert harness.allows_output(text, grammar=grammar + recursion) == matches, text


def test_a_grammar_may_recurse_and_applies_after_reasoning(harness):
    grammar = 'root ::= root "+" term | term\nterm ::= [0-9]+ | "(" root ")"'
    for text in ("1", "(1+(22))+3"):
        assert harness.allows_output(text, grammar=grammar)
    for text in ("(1", "1+", "()"):
        assert not harness.allows_output(text, grammar=grammar)

    matcher = harness.new_matcher(state=ReasoningState.OPEN, grammar=grammar)
    assert accepts(matcher, harness.encode("so</think>\n1"))
    assert not accepts(matcher, harness.encode("a"))


@pytest.mark.parametrize(
    ("grammar", "cause"),
    [
        ("# only a comment", "no rule named root"),
        ("root ::= word", "no rule named word"),
        ('root ::= "a"\nroot ::= "b"', "line 2.*defined twice"),
        ('root ::= "a', "string is not closed"),
        ("root ::= [a", "set is not closed"),
        ("root ::= [z-a]", "runs backwards"),
        ('root ::= ("a"', r"expected `\)`"),
        ('root ::= "a")', "expected a rule"),
        ("root ::= *", "nothing to repeat"),
        (r"root ::= [\d]", r"\\d is not an escape"),
        (r'root ::= "\ud800"', "not a character"),
        ('root ::= "a"{3,2}', "in order"),
        ('root ::= "a"{999999999}', "at most"),
        ("root ::= " + '"a"?' * 5000, "more than 4096 repetitions"),
        ("root ::= <think>", "tokens are not supported"),
        ('start: "a"', "expected a rule"),
        ("root ::= " + "(" * 9999, "nested"),
    ],
)
def test_a_bad_grammar_is_refused_with_its_cause(harness, grammar, cause):
    with pytest.raises(RequestError, match=cause):
        harness.compile(grammar=grammar)
