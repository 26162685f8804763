"""`make demo`: starts a prefill and a decode server, streams one answer, and stops them."""

import subprocess
import sys
from pathlib import Path

import kvrelay

KVRELAY = str(Path(sys.executable).with_name("kvrelay"))
QUESTION = "Why is the sky blue? Answer in three sentences."


def main() -> int:
    try:
        with kvrelay.serve(log=sys.stderr) as servers:
            print(f"\n> {QUESTION}\n", flush=True)
            port = servers.prefill[0].rpartition(":")[2]
            flags = [f"--port={port}", "--temperature=0", "--max-tokens=128", "--timeline"]
            status = subprocess.call([KVRELAY, "generate", QUESTION, *flags])
            print(flush=True)
            return status
    except kvrelay.StartError:
        return 1  # The servers' log, on stderr, gives the cause.


if __name__ == "__main__":
    sys.exit(main())
