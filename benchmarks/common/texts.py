"""Model-written prompts for the benchmarks that run a real chat model, and the name of that model."""

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

_CODE = """class Inventory:
    def __init__(self):
        self.items = {}

    def add(self, name, count):
        if count <= 0:
            raise ValueError("count must be positive")
        self.items[name] = self.items.get(name, 0) + count

    def remove(self, name, count):
        if self.items.get(name, 0) < count:
            raise KeyError(f"not enough of {name} in stock")
        self.items[name] -= count

    def report(self):
        for name, count in sorted(self.items.items()):
            print(f"{name}: {count}")
"""
PARAGRAPH = (
    "The harbour committee met on Tuesday to discuss the repair of the northern pier, which was damaged in the "
    "storms of last winter. The surveyor reported that eleven of the forty wooden piles must be replaced, and that "
    "the work would take about six weeks. Several fishermen asked that it begin after the herring season, and the "
    "committee agreed to ask for three quotes before its next meeting. The treasurer said that the reserve fund "
    "would cover half of the cost."
)
_MISSPELLED_PARAGRAPH = PARAGRAPH.replace("committee", "comittee").replace("weeks", "weaks")
_RECORDS = (
    '{"city": "Basel", "river": "Rhine", "bridges": 7}\n'
    '{"city": "Linz", "river": "Danube", "bridges": 5}\n'
    '{"city": "Lyon", "river": "Rhone", "bridges": 28}\n'
    '{"city": "Turin", "river": "Po", "bridges": 12}'
)

# Their outputs repeat much of the prompt.
EDIT_PROMPTS = [
    f"Rewrite this code with `items` renamed to `stock`:\n\n```python\n{_CODE}```",
    f"Add a docstring to each method:\n\n```python\n{_CODE}```",
    f"Repeat this text exactly:\n\n{PARAGRAPH}",
    f"Correct the spelling in this text:\n\n{_MISSPELLED_PARAGRAPH}",
    f"Copy these records, and change the key bridges to crossings:\n\n{_RECORDS}",
]

_TOPICS = ["the sea", "an old clock", "learning to cook", "a desert town", "glaciers", "a night train", "bees", "maps"]
_FORMS = ["Write a short story about {}.", "Explain to a child: {}.", "Write an essay on {}.", "Describe {} in detail."]
PROSE_PROMPTS = [form.format(topic) for form in _FORMS for topic in _TOPICS]
