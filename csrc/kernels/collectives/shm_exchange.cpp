// All-gather and all-to-all between the ranks of one host, through shared memory.
//
// A *message* is what one rank has for another: its rows in order, each with the tensors side by side. In an all-gather
// a rank has one message for all. Messages go in rounds. In a round, a rank fills its outbox, raises the counter in its
// header line, and reads each other outbox once its owner has counted as far.
//
// Rounds alternate between two sets of outboxes. That is enough, because a rank that has counted a round has read all
// of the one before. The buffer is:
//
//   a line with the stop flag, a line with each rank's counter, then outboxes [2][sender][message]
#include "kernels/common/kernel.h"

namespace longstride::ISA {
namespace {

// A run of consecutive floats of a message, within one row of one tensor.
struct MessageRun {
  const Transfer& transfer;
  Size row, column;
  Size offset;  // in this round's part of the message
  Size count;
};

struct ShmExchange {
  Worker& worker;
  const Transfer* const transfers[3];
  const SharedBuffer& buffer;
  const Size num_rows;

  const Size num_messages = transfers[0]->send.num_heads;
  const Size row_width = transfers[0]->send.width + transfers[1]->send.width + transfers[2]->send.width;
  const Size message_floats = num_rows * row_width;
  const Size header_bytes = (1 + buffer.num_ranks) * buffer.line_bytes;
  const Size outbox_lines = (buffer.num_bytes - header_bytes) / (2 * buffer.num_ranks * CACHE_LINE);
  const Size outbox_floats = outbox_lines * FLOATS_PER_CACHE_LINE;
  const Size floats_per_round = outbox_floats / num_messages;

  std::uint32_t* stop_flag() const { return reinterpret_cast<std::uint32_t*>(buffer.data); }

  std::uint32_t* round_counter(Size rank) const {
    return reinterpret_cast<std::uint32_t*>(buffer.data + (1 + rank) * buffer.line_bytes);
  }

  float* message(std::uint32_t round, Size sender, Size receiver) const {
    auto* outboxes = reinterpret_cast<float*>(buffer.data + header_bytes);
    float* outbox = outboxes + (round % 2 * buffer.num_ranks + sender) * outbox_floats;
    return outbox + receiver % num_messages * floats_per_round;
  }

  // Calls body(run) over this thread's part of the round that begins `start` floats into the message.
  void for_each_run(Size start, auto body) const {
    const Range part = worker.static_range(min(floats_per_round, message_floats - start));
    for (Size offset = part.begin; offset < part.end;) {
      Size column = (start + offset) % row_width;
      Size index = 0;
      while (column >= transfers[index]->send.width) {
        column -= transfers[index]->send.width;
        ++index;
      }

      const Transfer& transfer = *transfers[index];
      const Size row = (start + offset) / row_width;
      const Size count = min(transfer.send.width - column, part.end - offset);
      body(MessageRun{.transfer = transfer, .row = row, .column = column, .offset = offset, .count = count});
      offset += count;
    }
  }

  void send(std::uint32_t round, Size start) const {
    for_each_run(start, [&](const MessageRun& run) {
      for (Size receiver = 0; receiver < num_messages; ++receiver) {
        const bool is_only_for_self = num_messages > 1 && receiver == buffer.rank;
        if (is_only_for_self) continue;
        const float* from = at(run.transfer.send, run.row, receiver) + run.column;
        copy_floats(message(round, buffer.rank, receiver) + run.offset, from, run.count);
      }
    });
    worker.barrier();

    if (worker.index == 0 && !__atomic_load_n(stop_flag(), __ATOMIC_RELAXED)) {
      __atomic_store_n(round_counter(buffer.rank), round + 1, __ATOMIC_RELEASE);
    }
  }

  // A rank begins with its own message, which needs no wait.
  void receive(std::uint32_t round, Size start) const {
    const Size rank = buffer.rank;
    for (Size distance = 0; distance < buffer.num_ranks; ++distance) {
      const Size sender = (rank + distance) % buffer.num_ranks;
      const bool has_arrived = sender == rank || worker.wait_for_counter(round_counter(sender), round + 1, stop_flag());
      if (!has_arrived) return worker.fail("the ranks were told to stop");

      for_each_run(start, [&](const MessageRun& run) {
        const float* from = sender == rank ? at(run.transfer.send, run.row, rank % num_messages) + run.column
                                           : message(round, sender, rank) + run.offset;
        copy_floats(at(run.transfer.recv, run.row, sender) + run.column, from, run.count);
      });
    }
  }

  // Even after a failure it runs every round, since the other threads will reach their barriers.
  void run() const {
    std::uint32_t round = __atomic_load_n(round_counter(buffer.rank), __ATOMIC_RELAXED);
    for (Size start = 0; start < message_floats; start += floats_per_round) {
      send(round, start);
      receive(round, start);
      ++round;
    }
  }
};

}  // namespace

// A transfer that is not needed has a width of 0.
void shm_exchange(Worker& worker, const Transfer& first, const Transfer& second, const Transfer& third,
                  const SharedBuffer& buffer, const RowCount& num_tokens) {
  const ShmExchange exchange{.worker = worker,
                             .transfers = {&first, &second, &third},
                             .buffer = buffer,
                             .num_rows = checked_count(worker, num_tokens)};
  exchange.run();
}

}  // namespace longstride::ISA
