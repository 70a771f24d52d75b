"""A process that builds what it is sent, and ends when its input closes."""

import os
import pickle
import signal
import sys

from sparsify.errors import one_line


def serve() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle
    replies = os.fdopen(os.dup(1), "wb", buffering=0)
    os.dup2(2, 1)  # compilers print
    pickle.dump(None, replies)
    while True:
        try:
            program = pickle.load(sys.stdin.buffer)
        except EOFError:
            return
        try:
            program.build()
        except Exception as error:
            pickle.dump(one_line(error), replies)
        else:
            pickle.dump(None, replies)


if __name__ == "__main__":
    serve()
