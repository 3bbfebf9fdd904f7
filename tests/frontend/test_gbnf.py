import re
from itertools import product

import pytest

from longstride.checkpoint.source import ModelSource
from longstride.engine.protocol import ReasoningState
from longstride.errors import RequestError
from longstride.frontend.grammar.gbnf import Gbnf
from longstride.frontend.tokenizer import Tokenizer
from tests.frontend.agents import EOS, write_tokenizer
from tests.frontend.test_guide import SIZE, Grammars, accepts, encode, new_guide

# A rule that is never used, and makes each character a lexeme.
RECURSION = '\nunused ::= "(" unused ")" | "x"'


@pytest.fixture(scope="module")
def grammars(tmp_path_factory):
    return Grammars(Tokenizer(ModelSource(write_tokenizer(tmp_path_factory.mktemp("tokenizer")))), SIZE, "json")


def matches(grammars, grammar, text):
    return accepts(new_guide(grammars, schema=Gbnf(grammar)), [*encode(grammars.tokenizer, text), EOS])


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
def test_a_grammar_admits_what_the_same_regex_does(grammars, recursion, grammar, pattern, alphabet):
    for text in ("".join(each) for size in range(4) for each in product(alphabet, repeat=size)):
        assert matches(grammars, grammar + recursion, text) == bool(re.fullmatch(pattern, text, re.DOTALL)), text


def test_a_grammar_may_recurse_and_applies_after_thinking(grammars):
    grammar = 'root ::= root "+" term | term\nterm ::= [0-9]+ | "(" root ")"'
    texts = ["1", "(1+(22))+3", "(1", "1+", "()"]
    assert [matches(grammars, grammar, text) for text in texts] == [True, True, False, False, False]
    guide = new_guide(grammars, ReasoningState.OPEN, Gbnf(grammar))
    assert accepts(guide, encode(grammars.tokenizer, "so</think>\n1")) and not accepts(
        guide, encode(grammars.tokenizer, "a")
    )


@pytest.mark.parametrize(
    ("grammar", "cause"),
    [
        ("", "no rule named root"),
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
def test_a_bad_grammar_is_refused_with_its_cause(grammars, grammar, cause):
    with pytest.raises(RequestError, match=cause):
        new_guide(grammars, schema=Gbnf(grammar))
