// The work items of decode attention, whose splits are those of triton/attention/decode.py.
//
// An item is one split of one KV head's keys, for as many tokens of a row as make MAX_QUERIES queries. So a verify row
// reads the cache once. Query i of an item is head i % GROUP_SIZE of token i / GROUP_SIZE.
#pragma once
#include "attention_shape.cuh"

constexpr int TOKENS_PER_ITEM = MAX_QUERIES / GROUP_SIZE;
constexpr int PARTITION_PAGES = PARTITION_SIZE / PAGE_SIZE;

struct DecodeArguments {
  const u16* q;
  float* split_out;
  float* split_lse;
  WorkList rows;
  const int* page_table;
  int page_table_stride;
  int q_token_stride;
  float scale_log2;  // the softmax scale, times log2(e) and an FP8 cache's key scale
  float value_scale;
};

struct DecodeRow {
  int position;
  int length;
  int slot;
  int first_token;
  int decode_index;
};

// Walks a block's work items, and the pages of each. Every role in the block has one of its own.
class ItemCursor {
 public:
  int split;
  int kv_head;
  int offset = 0;  // of the item's first token in its row
  int page_index;

  DEVICE ItemCursor(const DecodeArguments& args, int count)
      : rows_(args.rows), num_rows_(args.rows.size()), count_(count) {
    read_next_row(index_);
    load_row();
    skip_empty_items();
  }

  DEVICE bool has_item() const { return index_ < count_; }
  DEVICE int slot() const { return row_.slot; }
  DEVICE int first_token() const { return row_.first_token + offset; }
  DEVICE int decode_index() const { return row_.decode_index + offset; }
  DEVICE int position() const { return row_.position + offset; }
  DEVICE int length() const { return min(row_.length - offset, TOKENS_PER_ITEM); }
  DEVICE int num_queries() const { return length() * GROUP_SIZE; }
  DEVICE int end() const { return position() + length(); }

  DEVICE bool has_page() const { return page_index * PAGE_SIZE < end(); }
  DEVICE int position_in_page() const { return position() - page_index * PAGE_SIZE; }  // it may lie outside the page

  DEVICE void next_page() {
    ++page_index;
    if (page_index % PARTITION_PAGES == 0) page_index += (NUM_SPLITS - 1) * PARTITION_PAGES;
  }

  DEVICE void next_item() {
    step();
    skip_empty_items();
  }

 private:
  DEVICE void load_row() {
    if (!has_item()) return;
    split = index_ / NUM_KV_HEADS / num_rows_;
    kv_head = index_ % NUM_KV_HEADS;
    row_ = next_row_;
    read_next_row(index_ + gridDim.x);
  }

  DEVICE void read_next_row(int index) {
    if (index >= count_) return;
    Span span = rows_[index / NUM_KV_HEADS % num_rows_];
    next_row_ = {span.position(), span.num_remaining(), span.slot(), span.first_token(), span.decode_index()};
  }

  DEVICE void step() {
    offset += TOKENS_PER_ITEM;
    if (offset < row_.length) return;
    offset = 0;
    index_ += gridDim.x;
    load_row();
  }

  DEVICE void skip_empty_items() {
    while (has_item() && first_page() * PAGE_SIZE >= end()) step();
    page_index = first_page();
  }

  // The split's first page that does not lie before the window of the item's first token.
  DEVICE int first_page() const {
    if constexpr (SLIDING_WINDOW == 0) return split * PARTITION_PAGES;
    int page = first_visible_page(position());
    int partition = page / PARTITION_PAGES;
    int partitions_ahead = (split + NUM_SPLITS - partition % NUM_SPLITS) % NUM_SPLITS;
    return max(page, (partition + partitions_ahead) * PARTITION_PAGES);
  }

  WorkList rows_;
  int num_rows_;
  int count_;
  int index_ = blockIdx.x;
  DecodeRow row_;
  DecodeRow next_row_;  // read an item ahead, which hides the latency
};

// The block's pages in order, each as its index among [pages, KV heads]. A whole warp walks them, and reads 32 entries
// of the page table at a time: one by one, each read would wait behind the loads of keys and values.
class PageStream {
 public:
  DEVICE PageStream(const DecodeArguments& args, int count) : args_(args), item_(args, count) { read_page_table(); }

  DEVICE bool has_page() const { return item_.has_item(); }
  DEVICE const ItemCursor& item() const { return item_; }
  DEVICE bool starts_item() const { return starts_item_; }
  DEVICE i64 page() const { return i64(__shfl_sync(~0u, own_page_, next_lane_)) * NUM_KV_HEADS + item_.kv_head; }

  DEVICE void advance() {
    item_.next_page();
    bool ends_item = !item_.has_page();
    if (ends_item) item_.next_item();
    starts_item_ = ends_item;
    ++next_lane_;
    if (ends_item || next_lane_ == WARP_SIZE) read_page_table();
  }

 private:
  DEVICE void read_page_table() {
    next_lane_ = 0;
    if (!has_page()) return;
    int offset = SLIDING_WINDOW ? item_.page_index % PARTITION_PAGES : 0;  // only a window begins inside a partition
    int lane = lane_index();
    int skipped_pages = (offset + lane) / PARTITION_PAGES * ((NUM_SPLITS - 1) * PARTITION_PAGES);
    int index = item_.page_index + lane + skipped_pages;
    const int* table = args_.page_table + i64(item_.slot()) * args_.page_table_stride;
    if (index * PAGE_SIZE < item_.end()) own_page_ = __ldcg(table + index);
  }

  const DecodeArguments& args_;
  ItemCursor item_;
  int own_page_ = 0;
  int next_lane_;
  bool starts_item_ = true;
};

DEVICE int count_items(const DecodeArguments& args) {
  int num_splits = min(args.rows.max_position() / PARTITION_SIZE + 1, NUM_SPLITS);
  return num_splits * args.rows.size() * NUM_KV_HEADS;
}

// `first_token` is the item's, in the step.
DEVICE const u16* query_pointer(const DecodeArguments& args, const ItemCursor& item, int first_token, int query) {
  int head = item.kv_head * GROUP_SIZE + query % GROUP_SIZE;
  return args.q + i64(first_token + query / GROUP_SIZE) * args.q_token_stride + head * HEAD_DIM;
}

// A query's place among the results of all splits. `first_decode_index` is that of the item's first token.
DEVICE i64 split_place(const ItemCursor& item, int first_decode_index, int query) {
  int head = item.kv_head * GROUP_SIZE + query % GROUP_SIZE;
  return (i64(first_decode_index + query / GROUP_SIZE) * NUM_HEADS + head) * NUM_SPLITS + item.split;
}
