"""The macros through which work_list.cuh learns the layout of a work list's records."""

from longstride.kernels.triton.work_lists import RECORD_WORDS, SpanRecord

CHUNK_SIZE = 64
RECORD_CONSTANTS = {
    "RECORD_SIZE": RECORD_WORDS.value,
    **{f"RECORD_{field.upper()}": index for index, field in enumerate(SpanRecord._fields)},
}
