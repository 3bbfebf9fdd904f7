"""The drafter that the repository holds, on its real target."""

from pathlib import Path

import pytest

from longstride import LLM, SamplingParams

DRAFTER = Path(__file__).parents[2] / "drafters/smollm2-135m"


@pytest.mark.hub
@pytest.mark.skipif(not DRAFTER.exists(), reason="the sdist has no drafters")
def test_the_shipped_drafter_is_small_and_drafts_well():
    assert sum(file.stat().st_size for file in DRAFTER.iterdir()) <= 12 * 2**20
    drafting = {"speculative_draft_model_path": str(DRAFTER), "speculative_verify": "fixed", "speculative_mix": "none"}
    llm = LLM("HuggingFaceTB/SmolLM2-135M-Instruct", device="cpu", threads=1, context_length=128, **drafting)
    question = "A ferry carries 14 cars on each trip. How many cars does it carry in 6 trips?"
    llm.chat([{"role": "user", "content": question}], SamplingParams(max_tokens=32, temperature=0))
    speculator = llm._front_end.client.engine.speculator
    assert speculator.num_tokens > 2 * speculator.num_rounds > 0  # the completion varies with the instruction set
