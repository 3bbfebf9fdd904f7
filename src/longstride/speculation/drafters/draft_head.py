"""The draft head: an int4 copy of the target's LM head, for a draft model that would otherwise share that.

Reading the head is most of a draft step. The copy keeps every token of the vocabulary, so no language is favoured, and
its rounding can change only which tokens are proposed.
"""

from longstride.checkpoint.loader import Loader
from longstride.kernels.weights import Weight, WeightFormat
from longstride.models.decoder import Decoder

FORMAT = WeightFormat.INT4
MIN_TARGET_BITS = 8  # a copy of a narrower head would save too little to be worth its memory


def load_draft_head(target: Decoder, loader: Loader) -> Weight | None:
    """Returns None if the target's head is narrow already, or is stored quantized."""
    if target.lm_head.format.bits < MIN_TARGET_BITS:
        return None
    rows = target.parallel.split_vocab(target.vocab_size)
    checkpoint = target.builder.loader.checkpoint
    head = loader.quantized_copy(checkpoint, target.lm_head_name, rows, target.builder.hidden_size, FORMAT)
    if head is not None:
        head.output_scale = target.lm_head.output_scale
    return head
