"""Random traffic for the families whose layers other families' tests cover, each in its own arrangement."""

import pytest

from tests.backends import ISAS, TRITON_ON_GPU
from tests.checkpoint.formats.gguf.converter import add_mtp
from tests.checkpoints import write_checkpoint
from tests.models.test_mamba2 import check_random_traffic

pytestmark = pytest.mark.parametrize("backend", [*ISAS[:1], TRITON_ON_GPU])


def test_batch_chunks_capture_preemption_and_mtp_change_no_bit_of_qwen3_next(tmp_path, backend):
    write_checkpoint(tmp_path, "qwen3_next")
    add_mtp(tmp_path)
    check_random_traffic(tmp_path, backend, "NEXTN")


@pytest.mark.parametrize("family", ["qwen2", "qwen4"])
def test_batch_chunks_capture_preemption_and_ngram_drafts_change_no_bit(tmp_path, backend, family):
    pytest.importorskip(f"transformers.models.{family}")
    write_checkpoint(tmp_path, family)
    check_random_traffic(tmp_path, backend, "NGRAM")
