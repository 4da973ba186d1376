"""The limit on how many files a process may have open."""

import errno
import socket
from typing import ClassVar


def limits() -> tuple[int, int]:
    """The soft limit, which is in force, and the hard limit, to which it may be raised."""
    import resource  # Windows has no such module.

    return resource.getrlimit(resource.RLIMIT_NOFILE)


def set_soft_limit(limit: int) -> None:
    import resource

    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limits()[1]))


class OpenFileLimit:
    """Raises this process's soft limit when it gets in the way, and puts it back afterwards.

    The limit is not raised sooner because the user's code shares it, and `select` fails on
    descriptors above 1,023.
    """

    _raised_by: ClassVar[set["OpenFileLimit"]] = set()
    _before_raising: ClassVar[int] = 0

    @classmethod
    def original(cls) -> int:
        """The soft limit as the user set it."""
        return cls._before_raising if cls._raised_by else limits()[0]

    def try_to_raise(self) -> bool:
        soft, hard = limits()
        if soft >= hard:
            return False
        OpenFileLimit._before_raising = self.original()
        self._raised_by.add(self)
        set_soft_limit(min(2 * soft, hard))
        return True

    def restore(self) -> None:
        if self._raised_by == {self}:
            set_soft_limit(self._before_raising)
        self._raised_by.discard(self)

    def socket_pair(self, fraction: float) -> tuple[socket.socket, socket.socket] | None:
        """Open a pair of sockets, unless that would use more than `fraction` of the hard limit.

        A new descriptor gets the lowest free number, so its number says how many are in use.
        """
        while True:
            try:
                first, second = socket.socketpair()
            except OSError as error:
                if error.errno != errno.EMFILE:
                    raise
            else:
                if second.fileno() < fraction * limits()[0]:
                    return first, second
                first.close()
                second.close()
            if not self.try_to_raise():
                return None
