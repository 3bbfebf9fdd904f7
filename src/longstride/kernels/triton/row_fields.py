"""The index of each field of `Row`, as constants for kernels.

`Layout.rows` is [fields, max_rows], so field F of row r is at `rows_ptr + F * max_rows + r`.
"""

import triton.language as tl

from longstride.kernels.layout import Row

ROW_SLOT = tl.constexpr(Row._fields.index("slot"))
ROW_POSITION = tl.constexpr(Row._fields.index("position"))
ROW_LENGTH = tl.constexpr(Row._fields.index("length"))
ROW_PROMPT_LENGTH = tl.constexpr(Row._fields.index("prompt_length"))
ROW_NUM_OUTPUTS = tl.constexpr(Row._fields.index("num_outputs"))
ROW_NUM_DRAFTS = tl.constexpr(Row._fields.index("num_drafts"))
ROW_NUM_ACCEPTED = tl.constexpr(Row._fields.index("num_accepted"))
