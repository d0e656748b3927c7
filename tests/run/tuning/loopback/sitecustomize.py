"""Loaded by every Python process of a Ray test: refuses any address but loopback, and notes the attempt."""

import os
import sys
from pathlib import Path

LOOPBACK = ("127.0.0.1", "::1", "localhost", "::ffff:127.0.0.1")


def audit(event, arguments):
    if event in ("socket.connect", "socket.bind", "socket.sendto") and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    elif event == "socket.getaddrinfo":
        host = arguments[0]
    else:
        return
    with Path(os.environ["ADDRESS_LOG"]).open("a") as log:
        log.write(f"{'loopback' if host in LOOPBACK else 'outward'} {event} {host!r}\n")
    if host not in LOOPBACK:
        raise OSError(f"Tests use loopback only, not {host!r}.")


sys.addaudithook(audit)
