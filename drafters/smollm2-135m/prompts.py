"""Writes the prompts on which this drafter was trained. README.md has the command.

The word lists and templates are model-written. The target itself finishes most function headers, for variety.
"""

import argparse
import json
import multiprocessing
import random
import re
from collections import Counter
from functools import partial
from pathlib import Path
from typing import NamedTuple

SHARES = {"header": 0.46, "word_problem": 0.38, "code_request": 0.07, "chat": 0.09}
OVERLAP_WORDS = 10  # words in a row that a prompt may not share with an excluded file


def words(text: str) -> list[str]:
    return text.split()


def phrases(text: str) -> list[str]:
    return [each.strip() for each in text.split("|")]


VERBS = words("""add align apply average balance build calculate cap check choose chunk classify clean collect combine
compare compress compute concat convert count create decode dedupe delete detect digit divide double drop encode
evaluate expand extract fill filter find first fix flatten flip format generate get group has index insert interleave
invert is is is join keep largest last list longest make map mask match max mean median merge min most move multiply
next normalize nth order pad pair parse partition pick process rank read reduce remove repeat replace reverse rotate
round running scale score search select shift shortest shuffle smallest solve sort split square strip subtract sum swap
take to total transform trim unique update validate wrap zip""")
THINGS = words("""age amount angle area array balance base binary bit block book bracket card case cell change char
character city code coin color column cost count cube date day degree depth difference digit distance divisor duplicate
edge element email entry error event factor field file fraction gap grade graph grid group height hour id index integer
interval item key label length letter level line list matrix message minute mode month multiple name neighbor node note
number operation order pair palindrome password path pattern peak percent player point polynomial position power prefix
price prime product range rate ratio record remainder root row run score segment sentence sequence series set side sign
size space speed square stack step string student subarray substring suffix sum symbol tag task temperature term text
ticket time token tree triangle tuple unit url user value vector version vote vowel weight window word year zero""")
KINDS = words("""adjacent all alternating balanced closest common consecutive distinct duplicate empty equal even first
increasing largest last leading longest lowercase middle missing negative nested odd positive prime repeated shortest
smallest sorted unique uppercase valid""")
SAMPLES = words("""a ab abc abcd aaa apple banana Bob cat dog foo bar baz hello Hello world python Python test x xyz red
green blue one two three level 123 42 a1b2 The quick fox is it on AbC data 1,2 a-b (a) [] ok yes no""")
ARGUMENTS = {
    "int": words("n n n k m x y a b num number limit size count target start end base index width"),
    "float": words("x value rate number amount weight factor radius epsilon ratio limit"),
    "str": words("s s text string word sentence name line txt pattern prefix sep message a b"),
    "bool": words("reverse strict flag ignore_case"),
    "List[int]": words("nums numbers arr lst l values items xs data array scores seq"),
    "List[float]": words("numbers values data xs prices samples weights points"),
    "List[str]": words("words strings names lines items tokens lst keys"),
    "List[List[int]]": words("grid matrix rows intervals pairs"),
    "Dict[str, int]": words("d counts mapping scores table"),
    "Tuple[int, int]": words("pair point interval bounds"),
    "List[Any]": words("items values lst elements"),
    "Optional[int]": words("limit default n"),
}
TYPES = [*ARGUMENTS, *["int", "str", "List[int]"] * 4, *["List[str]", "List[float]", "float"] * 2]
SPOKEN = {"int": "an integer", "float": "a number", "str": "a string", "bool": "a flag", "List[str]": "a list of words"}
OPENINGS = phrases("""Given {input}, | Given {input} {argument}, return | You are given {input}. | Return | Return the |
Returns {a} | {Verb} | {Verb} the {kind} | {Verb} all {thing}s | Write a function that | Implement a function that takes
| This function takes {input} and | Takes {input} and returns | Check whether | Return True if | Find the {kind} | From
| For each {thing} in | Your task is to | A {thing} is called {kind} if | The input is {input} | Create a function
{name} that | Compute the | Count how many | {argument} is {input} | Determine if | We have {input} | In this problem,
| Suppose | Out of the | Produce | Convert {input}""")
TOPICS = phrases("""photosynthesis | the water cycle | inflation | black holes | vaccines | ancient Rome | recursion |
machine learning | climate change | a healthy diet | sleep | the internet | electric cars | democracy | jazz | chess |
volcanoes | DNA | saving money | remote work | public speaking | gardening | baking | running | meditation | dogs |
the moon | databases | encryption | friendship | a job interview | learning Spanish | Japan | Paris | the ocean | git |
gravity | probability | fractions | poetry | photography | solar power | the Renaissance | time management | camping |
football | coffee | recycling | operating systems | marketing | a birthday party | the human heart | earthquakes""")
ASKS = phrases("""Explain {0} to {who}. | What is {0}? | Write {form} about {0}. | Give me {n} tips on {0}. | How does
{0} relate to {1}? | Compare {0} and {1}. | Why does {0} matter to {who}? | List {n} facts about {0}. | How do I get
started with {0}? | Write {form} for {who} that mentions {0} and {1}. | What are the pros and cons of {0}? | I am {who}.
What should I know about {0}? | Describe the history of {0}. | Hi! Can you help me with {0}? | What do people get wrong
about {0}? | Plan {n} lessons on {0}. | Tell me about {noun}. | Write {form} about {name} and the {noun}.""")
FORMS = phrases(
    "a poem | a short story | an email | a paragraph | a tweet | an essay | a summary | a dialogue | a quiz"
)
PEOPLE = phrases("a child | a student | a beginner | a teacher | an engineer | a manager | a friend | a parent")
LANGUAGES = ["Python"] * 8 + words("JavaScript Java C++ C Go Rust SQL Bash TypeScript")
EXAMPLE_STYLES = [">>> {}\n    {!r}"] * 6 + ["{} == {!r}", "{} -> {!r}", "{} => {!r}", "{} returns {!r}"]
DOCSTRING_END = '\n    """\n'


class Header(NamedTuple):
    """A function's header, with a gap in its docstring for the target to fill."""

    start: str
    end: str


class PromptWriter(random.Random):
    """Writes random prompts of each kind in SHARES."""

    def __init__(self, seed: int, questions: list[str]) -> None:
        """Collects people's names and countable nouns from GSM8K's `questions`."""
        super().__init__(seed)
        self.questions = questions
        text = " ".join(questions)
        lowercase_counts = Counter(re.findall(r"\b[a-z]+\b", text))

        subjects = re.findall(r"\b([A-Z][a-z]{2,})(?:'s| has| is| wants| bought)\b", text)
        self.names = sorted({name for name in subjects if name.lower() not in lowercase_counts})

        not_a_unit = "(?!times|years|hours|minutes|days|weeks|months|seconds|less|dollars|cents)"
        counts_after_number = Counter(re.findall(rf"\d {not_a_unit}([a-z]{{3,}}s)\b", text))
        self.nouns = sorted(word for word, count in counts_after_number.items() if 6 * count > lowercase_counts[word])

        self.substitutes = dict.fromkeys(self.names, self.names) | dict.fromkeys(self.nouns, self.nouns)

    def word_problem(self) -> str:
        """Returns a training question with other people, things and numbers, and at times a sentence from another."""
        text = self.choice(self.questions)
        if self.random() < 0.15:
            sentences = text.split(". ")
            index = self.randrange(len(sentences))
            sentences.insert(index, self.choice(self.questions).split(". ")[0])
            text = ". ".join(sentences)

        replacements: dict[str, str] = {}  # a word is replaced alike throughout
        return re.sub(r"\w+", lambda match: replacements.setdefault(match[0], self._vary_word(match[0])), text)

    def chat(self) -> str:
        fields = {
            "who": self.choice(PEOPLE),
            "form": self.choice(FORMS),
            "n": self.randint(2, 9),
            "noun": self.choice(self.nouns),
            "name": self.choice(self.names),
        }
        template = on_one_line(self.choice(ASKS))
        question = template.format(*self.sample(TOPICS, 2), **fields)
        return question + self.choice(["", "", "", " Be brief.", " Use a list.", " Give an example.", " Thanks!"])

    def code_request(self) -> str:
        verb, kind, thing, other = map(self.choice, (VERBS, KINDS, THINGS, THINGS))
        preposition = self.choice(["in", "of", "from"])
        container = self.choice(["list", other])
        task = f"{verb} the {kind} {thing}s {preposition} a {container}"
        templates = ["Write a {} function to {}.", "In {}, how do I {}?", "Show me {} code to {}, with tests."]
        return self.choice(templates).format(self.choice(LANGUAGES), task)

    def header(self) -> Header:
        verb, kind, thing, other = map(self.choice, (VERBS, KINDS, THINGS, THINGS))
        name = self._function_name(verb, kind, thing, other)
        types = self.choices(TYPES, k=self.choice([1, 1, 1, 2, 2, 3]))
        arguments = {self.choice(ARGUMENTS[type_name]): type_name for type_name in types}
        result_type = "bool" if verb in ("is", "has", "check") else self.choice([*TYPES, *types * 8])
        signature = self._signature(arguments, result_type)
        imports = self._imports(signature)

        first_argument, first_type = next(iter(arguments.items()))
        fields = {
            "input": SPOKEN.get(first_type, f"a list of {thing}s"),
            "a": SPOKEN.get(result_type, "a list"),
            "name": name,
            "argument": first_argument,
            "Verb": verb.title(),
            "kind": kind,
            "thing": thing,
        }
        space = self.choice(["", " ", "\n    "])
        opening = on_one_line(self.choice(OPENINGS)).format(**fields)
        examples = self._examples(name, list(arguments.values()), result_type)
        return Header(f'{imports}def {name}{signature}:\n    """{space}{opening}', examples + DOCSTRING_END)

    def _vary_word(self, word: str) -> str:
        if word.isdigit() and word[0] != "0" and self.random() < 0.7:
            unit = 10 ** (len(word) - len(word.rstrip("0")))  # round numbers stay round
            lowest = 2 if unit == 1 else 1
            return str(unit * self.randint(lowest, max(9, 2 * int(word) // unit)))
        if word in self.substitutes and self.random() < 0.7:
            return self.choice(self.substitutes[word])
        return word

    def _function_name(self, verb: str, kind: str, thing: str, other: str) -> str:
        names = [
            f"{verb}_{thing}",
            f"{verb}_{thing}s",
            f"{verb}_{kind}",
            f"{kind}_{thing}",
            f"{verb}_{kind}_{thing}s",
            f"{thing}_to_{other}",
            f"{thing}_{other}",
            verb + thing.title(),
            thing,
        ]
        return self.choice(names)

    def _signature(self, arguments: dict[str, str], result_type: str) -> str:
        if self.random() >= 0.65:
            return f"({', '.join(arguments)})"
        annotated = [f"{name}: {type_name}" for name, type_name in arguments.items()]
        signature = f"({', '.join(annotated)})"
        if self.random() < 0.9:
            signature += f" -> {result_type}"
        if self.random() < 0.15 and "Optional" not in signature:
            return signature.lower()
        return signature

    def _imports(self, signature: str) -> str:
        typing_names = dict.fromkeys(re.findall("List|Dict|Tuple|Any|Optional", signature))
        if typing_names:
            return f"from typing import {', '.join(typing_names)}\n\n\n"
        return self.choice(["", "\n", "\n\n", "import math\n\n"])

    def _examples(self, name: str, argument_types: list[str], result_type: str) -> str:
        """Returns a docstring's example calls. Their results are random."""
        style = self.choice(EXAMPLE_STYLES)
        lines = self.choice([[], [], [], [""], ["", "Examples:"], ["For example:"], ["Example:"]])
        num_examples = self.choice([0, 1, 1, 2, 2, 2, 3])
        if not num_examples:
            return ""

        for _ in range(num_examples):
            values = [self._literal(type_name) for type_name in argument_types]
            result = self._literal(result_type)
            first = values[0]
            if result_type == argument_types[0] and isinstance(first, list | str):
                result = self.choice([first[::-1], first[1:], first[::2], first, result])  # as real results often are
            call = f"{name}({', '.join(map(repr, values))})"
            lines.append(style.format(call, result))
        return "".join(f"\n    {line}".rstrip(" ") for line in lines)

    def _literal(self, type_name: str) -> object:
        if type_name.startswith("List"):
            item_type = type_name.removeprefix("List[")[:-1]
            length = self.randint(1, 3) if "[" in item_type else self.choice([0, 1, 2, 3, 3, 3, 4, 5, 6])
            return [self._literal(item_type) for _ in range(length)]
        if type_name.startswith("Dict"):
            return {self.choice(SAMPLES): self._literal("int") for _ in range(self.randrange(3))}
        if type_name.startswith("Tuple"):
            return self._literal("int"), self._literal("int")
        if type_name == "str":
            return " ".join(self.choices(SAMPLES, k=self.choice([0, 1, 1, 1, 1, 2, 3])))
        if type_name == "float":
            return round(self.uniform(-1, 9), self.choice([0, 1, 1, 2]))
        if type_name == "bool":
            return self.random() < 0.5
        low, high = self.choice([(0, 5), (1, 9), (1, 9), (-5, 20), (0, 150)])
        return self.randint(low, high)


def on_one_line(text: str) -> str:
    return " ".join(text.split())


def finish_headers(model: str, headers: list[Header]) -> list[str]:
    """Has the target write each description. A third keep whatever else it puts in the docstring, such as examples."""
    from longstride import LLM, SamplingParams

    stops = [['"""'], ['"""', ">>>", "\n\n"], ['"""', ">>>", "Args:", ":param"]]
    params = [
        SamplingParams(max_tokens=48 if seed % 3 else 96, temperature=0.9, min_p=0.01, stop=stops[seed % 3], seed=seed)
        for seed in range(len(headers))
    ]
    llm = LLM(
        model,
        speculative_algorithm="NONE",
        disable_radix_cache=True,
        max_running_requests=512,
        context_length=256,
        cudagraph_capture_sizes=[2048],
    )
    results = llm.generate([header.start for header in headers], params)

    prompts = []
    for index, (header, result) in enumerate(zip(headers, results, strict=True)):
        [completion] = result.outputs
        description = completion.text
        if completion.finish_reason == "length":  # cut it after its last whole line or sentence
            cut = max(description.rfind("\n"), description.rfind(". ") + 1)
            description = description[:cut] or description
        end = DOCSTRING_END if ">>>" in description else header.end
        prompt = header.start + description.rstrip() + end
        prompts.append(prompt if index % 5 else prompt.rstrip())  # without the last line break, it writes more bodies
    return prompts


def word_ngrams(text: str) -> set[tuple[str, ...]]:
    text_words = re.findall(r"\w+", text.lower())
    starts = range(len(text_words) - OVERLAP_WORDS + 1)
    return {tuple(text_words[start : start + OVERLAP_WORDS]) for start in starts}


def read_texts(file: Path) -> list[str]:
    rows = [json.loads(line) for line in file.read_text().splitlines()]
    return [row.get("prompt") or row["question"] for row in rows]


def write_questions(writer: PromptWriter, counts: dict[str, int]) -> list[str]:
    """Returns the prompts that go through the chat template. Up to a quarter of the word problems are GSM8K's own."""
    questions = writer.questions[: counts["word_problem"] // 4]
    questions += [writer.word_problem() for _ in range(counts["word_problem"] - len(questions))]
    questions += [writer.code_request() for _ in range(counts["code_request"])]
    questions += [writer.chat() for _ in range(counts["chat"])]
    return questions


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--questions", type=Path, required=True, help="GSM8K's training questions, as JSONL")
    parser.add_argument("--exclude", type=Path, nargs="*", default=[], help="test sets, as JSONL")
    parser.add_argument("--output", type=Path, required=True)
    parser.add_argument("--count", type=int, default=130_000)
    parser.add_argument("--processes", type=int, default=1)
    parser.add_argument("--seed", type=int, default=0)
    return parser.parse_args()


def main() -> None:
    args = parse_args()
    writer = PromptWriter(args.seed, read_texts(args.questions))
    counts = {kind: int(share * args.count) for kind, share in SHARES.items()}
    headers = [writer.header() for _ in range(counts["header"])]

    with multiprocessing.get_context("spawn").Pool(args.processes) as pool:
        shards = [headers[rank :: args.processes] for rank in range(args.processes)]
        finishing = pool.map_async(partial(finish_headers, args.model), shards)
        questions = write_questions(writer, counts)
        functions = [text for shard in finishing.get() for text in shard]

    excluded = set()
    for file in args.exclude:
        for text in read_texts(file):
            excluded |= word_ngrams(text)
    rows = [{"question": text} for text in questions if excluded.isdisjoint(word_ngrams(text))]
    rows += [{"prompt": text} for text in functions if excluded.isdisjoint(word_ngrams(text))]

    args.output.write_text("".join(json.dumps(row) + "\n" for row in rows))
    num_dropped = len(questions) + len(functions) - len(rows)
    print(f"wrote {len(rows):,} prompts, and dropped {num_dropped:,} for overlap")


if __name__ == "__main__":
    main()
