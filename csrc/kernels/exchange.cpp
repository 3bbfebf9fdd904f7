// Moves rows between the ranks of one host, through the memory that they share.
//
// A *message* is what one rank has for another: its rows in order, each the parcels side by side. It goes in rounds. In
// one, a rank fills its area, counts the round in its header line, and reads each other area when its owner has counted
// as far. Rounds alternate between two sets of areas: a rank that has counted a round has read all of the one before.
#include "kernels/kernels.h"

namespace longstride::ISA {

void exchange(Worker& worker, const Parcel& a, const Parcel& b, const Parcel& c, const Mailbox& mailbox,
              const Live& live) {
  const Parcel* const parcels[] = {&a, &b, &c};
  const Size rank = mailbox.rank, ranks = mailbox.ranks, messages = a.sent.heads;
  const Size width = a.sent.size + b.sent.size + c.sent.size, total = rows_of(worker, live) * width;

  const auto line = [&](Size i) { return reinterpret_cast<std::uint32_t*>(mailbox.data + i * MAILBOX_LINE); };
  const std::uint32_t* stop = line(0);
  auto* const areas = reinterpret_cast<float*>(line(1 + ranks));
  const Size area = (mailbox.bytes - (1 + ranks) * MAILBOX_LINE) / (2 * ranks * LINE) * (LINE / sizeof(float)),
             room = area / messages;

  std::uint32_t round = __atomic_load_n(line(1 + rank), __ATOMIC_RELAXED);
  for (Size start = 0; start < total; start += room, ++round) {
    const auto message = [&](Size sender, Size receiver) {
      return areas + (round % 2 * ranks + sender) * area + receiver % messages * room;
    };
    // Calls visit(parcel, row, column, place in the round, bytes) for each run in this thread's share of a message.
    const auto for_runs = [&](auto visit) {
      for (auto [place, end] = worker.share(min(room, total - start)); place < end;) {
        const Parcel* const* parcel = parcels;
        Size column = (start + place) % width;
        while (column >= (*parcel)->sent.size) column -= (*parcel++)->sent.size;
        const Size count = min((*parcel)->sent.size - column, end - place);
        visit(**parcel, (start + place) / width, column, place, count * sizeof(float));
        place += count;
      }
    };

    for_runs([&](const Parcel& parcel, Size row, Size column, Size place, Size bytes) {
      for (Size receiver = 0; receiver < messages; ++receiver) {
        if (messages == 1 || receiver != rank)
          __builtin_memcpy(message(rank, receiver) + place, at(parcel.sent, row, receiver) + column, bytes);
      }
    });
    worker.barrier();
    if (worker.index == 0 && !__atomic_load_n(stop, __ATOMIC_RELAXED))
      __atomic_store_n(line(1 + rank), round + 1, __ATOMIC_RELEASE);

    for (Size turn = 0; turn < ranks; ++turn) {
      const Size sender = (rank + turn) % ranks;
      if (sender != rank && !worker.wait_for(line(1 + sender), round + 1, stop)) {
        worker.fail("the ranks were told to stop");
        break;  // and go on to the barriers that the other threads will reach
      }
      for_runs([&](const Parcel& parcel, Size row, Size column, Size place, Size bytes) {
        const float* from =
            sender == rank ? at(parcel.sent, row, rank % messages) + column : message(sender, rank) + place;
        __builtin_memcpy(at(parcel.received, row, sender) + column, from, bytes);
      });
    }
  }
}

}  // namespace longstride::ISA
