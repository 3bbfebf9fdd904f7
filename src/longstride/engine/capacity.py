"""How much an engine holds. Start-up decides it before any weight is read."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Capacity:
    """The sizes of an engine's tables and steps, which never change."""

    max_model_len: int
    num_slots: int
    num_pages: int
    page_size: int  # in positions, of which each rank of a DCP group holds its share

    max_batch_tokens: int
    max_batch_outputs: int
    chunk_alignment: int  # prompts are cut only at its multiples
    tiers: tuple[int, ...]  # the token counts for which the target's step is captured
    draft_tiers: tuple[int, ...]  # the request counts for which the draft model's step is captured

    prefix_caching: bool
    max_cached_pages: int  # the most that the prefix cache holds for no request
    num_snapshots: int  # the recurrent states that it holds
    decode_kv_reusable: bool  # whether a decode writes the keys and values that a prefill of its tokens would

    num_spare_slots: int = 0  # among `num_slots`, so that a request can pause for another and keep its state
    num_windows: int = 0  # that the sliding-window layers' pool holds; 0 if they keep all tokens, as other layers do
    window_pages: int = 0  # the most that a request holds of that pool, or of the one with the shortest window
    has_draft_head: bool = False  # whether the draft model gets its own copy of the LM head
    max_image_tokens: int = 0  # of one input of the vision tower; 0 if the engine has none
    max_loras: int = 0  # the adapters that the device holds; 0 if the engine takes none
    max_lora_rank: int = 0

    @property
    def max_running_requests(self) -> int:
        """The most requests that have a row in one step."""
        return self.num_slots - self.num_spare_slots

    @property
    def kv_cache_tokens(self) -> int:
        return self.num_pages * self.page_size
