"""The requests that wait for a slot, by priority and by group."""

from collections import OrderedDict, deque
from collections.abc import Iterator

from longstride.engine.request import Request

_Groups = OrderedDict[int, deque[Request]]  # by group id, in the order of their turns


class WaitingQueue:
    """Keeps a queue of groups for each priority, and a queue of requests for each group. None of them is empty."""

    def __init__(self) -> None:
        self._by_priority: dict[int, _Groups] = {}
        self._length = 0
        self.num_prompt_tokens = 0

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Request]:
        for priority in sorted(self._by_priority):
            for group in self._by_priority[priority].values():
                yield from group

    def heads(self) -> Iterator[Request]:
        """Yields the first request of each group of the most urgent priority. The queue must not be empty."""
        groups = self._by_priority[min(self._by_priority)]
        for group in groups.values():
            yield group[0]

    def has_less_urgent_than(self, priority: int) -> bool:
        return max(self._by_priority, default=priority) > priority

    def firsts_less_urgent_than(self, priority: int) -> list[Request]:
        """Returns the first request of each less urgent priority."""
        firsts = []
        for other_priority, groups in self._by_priority.items():
            if other_priority > priority:
                first_group = next(iter(groups.values()))
                firsts.append(first_group[0])
        return firsts

    def append(self, request: Request) -> None:
        """Puts a request last in its group. A new group goes last too."""
        self._group_of(request).append(request)
        self._length += 1
        self.num_prompt_tokens += request.prompt_length

    def prepend(self, request: Request) -> None:
        """Puts a request first in its group, and the group first in its priority."""
        self._group_of(request).appendleft(request)
        self._by_priority[request.priority].move_to_end(request.group_id, last=False)
        self._length += 1
        self.num_prompt_tokens += request.prompt_length

    def remove(self, request: Request) -> None:
        groups = self._by_priority[request.priority]
        group = groups[request.group_id]
        group.remove(request)
        self._length -= 1
        self.num_prompt_tokens -= request.prompt_length

        if not group:
            del groups[request.group_id]
        if not groups:
            del self._by_priority[request.priority]

    def take_turn(self, request: Request) -> None:
        """Removes a request that is admitted, and sends its group to the back unless it has the same prompt next.

        The choices of a prompt thus start together, while the prefix cache holds that prompt.
        """
        groups = self._by_priority[request.priority]
        group = groups[request.group_id]
        self.remove(request)
        if group and group[0].tokens != request.tokens:
            groups.move_to_end(request.group_id)

    def _group_of(self, request: Request) -> deque[Request]:
        groups = self._by_priority.setdefault(request.priority, OrderedDict())
        return groups.setdefault(request.group_id, deque())
