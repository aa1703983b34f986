"""Asks the daemon to admit a start. Every start waits for this, and importing socket and json would double it."""

import _socket
import posix
import sys
import time

_SOCKET = "/run/llamad/private/hooks/hooks.sock"


def main() -> None:
    name = sys.argv[1].replace("\\", "\\\\")  # the only character of a unit's name that JSON minds
    call = f'{{"method": "io.llamad.hooks.Admit", "parameters": {{"name": "{name}"}}}}\0'
    tries = 0
    while tries < 200:  # long enough for a killed daemon to be back
        tries += 1
        sock = _socket.socket(_socket.AF_UNIX)
        try:
            sock.connect(_SOCKET)
            tries = 0
            sock.sendall(call.encode())
            if sock.recv(4096):
                posix._exit(0)
        except OSError:
            pass
        sock.close()
        time.sleep(0.05)
    sys.exit("llamad does not answer, so the model starts with the files that it generated last")
