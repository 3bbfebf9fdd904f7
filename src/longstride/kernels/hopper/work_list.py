"""The macros through which work_list.cuh learns the layout of a work list's records."""

from longstride.kernels.triton.work_lists import HEADER_MAX_POSITION, RECORD_WORDS, SpanRecord

CHUNK_SIZE = 64
RECORD_CONSTANTS = {
    "RECORD_SIZE": RECORD_WORDS.value,
    "HEADER_MAX_POSITION": HEADER_MAX_POSITION.value,
    **{f"RECORD_{field.upper()}": index for index, field in enumerate(SpanRecord._fields)},
}
