"""Stand-ins for a batch's strings and other objects, which show whether a traced step depends on them."""

from typing import Any, NoReturn


class WasRead(Exception):
    """The step used a value that it was traced without."""


class Unread:
    """Passes `isinstance` as the value would, and may be moved about. Any other use is noted in `reads`."""

    def __init__(self, kind: type, place: int, reads: set[int]) -> None:
        self._unread = kind, place, reads

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self._unread[0]

    def _read(self, *_: Any, **__: Any) -> NoReturn:
        place, reads = self._unread[1:]
        reads.add(place)  # The step may catch the exception.
        raise WasRead


def place_of(value: Unread) -> int:
    """Which of the inputs' leaves it stands for."""
    return value._unread[1]


# Python looks these up on the class, so `__getattr__` does not see them.
_USES = (
    "getattr add bool call contains eq float format ge getitem gt hash int iter le len lt ne radd repr str"
)
for _name in _USES.split():
    setattr(Unread, f"__{_name}__", Unread._read)
