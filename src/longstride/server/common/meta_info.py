"""SGLang's `meta_info`, which /generate always returns and the OpenAI routes return on request."""

from longstride.frontend.output_state import OutputDelta
from longstride.server.common.encoding import Json


def format_meta_info(delta: OutputDelta, *, is_speculative: bool) -> Json:
    """Returns the token counts of an output, up to and including this delta."""
    meta_info: Json = {
        "prompt_tokens": len(delta.state.prompt_token_ids),
        "completion_tokens": delta.num_output_tokens,
        "cached_tokens": delta.state.num_cached_tokens,
    }
    if is_speculative and delta.num_decode_steps > 0:
        meta_info["spec_verify_ct"] = delta.num_decode_steps
        meta_info["spec_accept_length"] = delta.num_output_tokens / delta.num_decode_steps
    return meta_info
