"""`python -m tests.e2e.blockable KVRELAY ROLE FLAGS...` runs a server whose event loop can block.

SIGUSR2 blocks the loop until the switch says "run". The server's other threads go on.
"""

import os
import signal
import sys
import time
from pathlib import Path

from cli.main import main


def block(*_):
    while Path(os.environ["FAULT_SWITCH"]).read_text() != "run":
        time.sleep(0.05)


if __name__ == "__main__":
    signal.signal(signal.SIGUSR2, block)
    main(sys.argv[2:])
