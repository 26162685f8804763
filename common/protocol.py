"""What both ends of the stage stream agree on."""

from collections.abc import Mapping

PROTOCOL_VERSION = "1"  # changes only when old and new servers cannot work together
HEARTBEAT_INTERVAL_S = 1.0
SECONDS_A_PRIORITY = 2.0


def head_start_s(priority: int) -> float:
    """How much older than it is a request counts, in a line for room and against eviction."""
    return -priority * SECONDS_A_PRIORITY


def with_protocol(fingerprint: Mapping[str, str]) -> dict[str, str]:
    return {"protocol": PROTOCOL_VERSION, **fingerprint}


def mismatch(prefill: Mapping[str, str], decode: Mapping[str, str]) -> str:
    """Names each part in which two fingerprints differ. Empty if they are the same."""
    differences = [
        f"{part} ({prefill.get(part)} on the prefill server, {decode.get(part)} on the decode node)"
        for part in sorted({*prefill, *decode})
        if prefill.get(part) != decode.get(part)
    ]
    return f"the fingerprints differ in {', '.join(differences)}" if differences else ""
