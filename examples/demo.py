"""`make demo`: starts a prefill and a decode server, streams one answer, and stops them."""

import re
import subprocess
import sys
from pathlib import Path

KVRELAY = str(Path(sys.executable).with_name("kvrelay"))
QUESTION = "Why is the sky blue? Answer in three sentences."


def main() -> int:
    up = [KVRELAY, "up", "--port=0", "--http-port=0"]
    with subprocess.Popen(up, stdout=subprocess.PIPE, text=True) as servers:
        try:
            for line in servers.stdout or ():
                if ready := re.match(r"prefill ready: grpc=\S+:(\d+)", line):
                    print(f"\n> {QUESTION}\n", flush=True)
                    flags = [f"--port={ready[1]}", "--temperature=0", "--max-tokens=128"]
                    status = subprocess.call([KVRELAY, "generate", QUESTION, *flags, "--timeline"])
                    print(flush=True)
                    return status
            return 1
        finally:
            servers.terminate()


if __name__ == "__main__":
    sys.exit(main())
