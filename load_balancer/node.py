"""What is known of one decode node."""

from dataclasses import dataclass

from common.addresses import Address


@dataclass(frozen=True)
class Load:
    other_requests: int = 0  # of other prefill servers
    free_blocks: int = 0
    total_blocks: int = 1


@dataclass(eq=False)
class Node:
    address: Address
    why_unusable: str = "it has not answered yet"  # empty while requests may go to it
    load: Load = Load()  # as last reported
    own_requests: int = 0  # counted here as they come and go, so never stale
    max_request_tokens: int = 0  # 0 until it has been usable once
    max_choices: int = 0  # 0 from a node that takes only plain requests of one choice
    processors: frozenset[str] = frozenset()
    adapters: frozenset[str] = frozenset()  # their digests
    lanes: str = ""  # how KV reaches it
    why_suspect: str = ""  # it failed a request, and has not passed a probe or restarted since
    stalled: bool = False
    draining: bool = False
    paused: bool = False
    overdue: int = 0  # leases that it has been slow to give, and are still awaited
    credit: float = 0.0  # the policy's own

    @property
    def requests(self) -> int:
        return self.load.other_requests + self.own_requests
