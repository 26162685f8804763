"""`python -m tests.e2e.faulty FAULT ROLE FLAGS...` runs a server with one planted fault."""

import sys
import time

from cli.main import main
from engine.kv_pool import KvPool
from engine.worker import Worker
from kv_transfer.push import Push

POISON = [13, 13, 13]
ranges, launch = KvPool.ranges, Worker.launch


def corrupt():
    """The first block sent is overwritten with the bytes of the one after it."""

    def wrong(pool, *arguments):
        (source, target, _), *_ = right = ranges(pool, *arguments)
        size = pool.shape.block_layer_bytes
        return [*right, (source + size, target, size)]

    KvPool.ranges = wrong


def slow():
    """Every step takes a while, so that a test can act in the middle of an answer."""
    Worker.launch = lambda worker, chunks: time.sleep(0.01) or launch(worker, chunks)


def drop_link():
    """The first data connection fails with a put on its way."""
    put, dropped = Push.put, []

    def put_then_drop(push, *arguments):
        put(push, *arguments)
        if not dropped:
            dropped.append(push._link.close("a planted fault"))
            put(push, *arguments)

    Push.put = put_then_drop


def crash():
    def step(worker, chunks):
        if any(chunk.tokens == POISON for chunk in chunks):
            raise RuntimeError("a planted fault")
        return launch(worker, chunks)

    Worker.launch = step


if __name__ == "__main__":
    globals()[sys.argv[1]]()
    main(sys.argv[2:])
