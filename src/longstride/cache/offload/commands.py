"""What rank 0 tells every rank's `TransferWorker` to do. A *transfer* is a numbered command that ends later."""

from collections.abc import Sequence

from msgspec import Struct


class Item(Struct, frozen=True, array_like=True):
    """A page or a state snapshot."""

    key: bytes
    is_snapshot: bool
    index: int  # its number on the device
    blocks: Sequence[int] = ()  # its place in the host cache, if the command concerns that


class _Command(Struct, frozen=True, array_like=True, tag=True):
    pass


class Save(_Command, frozen=True):
    """Copies items from the device to the host cache."""

    number: int
    items: list[Item]
    replaced_keys: list[bytes]  # it may overwrite their blocks, so unfinished writes must stop reading those


class Write(_Command, frozen=True):
    """Makes a prefix the most recently used on disk, and writes those of its items that are missing there.

    The items are in the prefix's order, and the disk cache evicts the last of them first.
    """

    number: int
    items: list[Item]


class Load(_Command, frozen=True):
    """Copies items to the device."""

    number: int
    from_host: list[Item]
    from_disk: list[Item]


class Evict(_Command, frozen=True):
    """Tells the unfinished writes that items have left the device. It comes before any launch that overwrites them.

    The writes read those that have blocks from the host cache instead, and leave the others out.
    """

    blocks_by_key: dict[bytes, Sequence[int]]


class Delete(_Command, frozen=True):
    """Deletes the files of these keys, or with None all of this model's."""

    keys: list[bytes] | None


class Reset(_Command, frozen=True):
    """Cancels or waits for every transfer, and forgets their results."""


class Poll(_Command, frozen=True):
    """Asks which transfers have ended since the last poll."""


Command = Save | Write | Load | Evict | Delete | Reset | Poll
