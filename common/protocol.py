"""The constants and rules that both ends of a `DecodeService.Relay` stream share."""

from collections.abc import Mapping

PROTOCOL_VERSION = "1"  # changes only when old and new servers cannot work together
HEARTBEAT_INTERVAL_S = 1.0
# A peer's silence is counted in beats, so that a pause of this process does not add to it.
SILENCE_LIMIT_BEATS = 3
HEAD_START_PER_PRIORITY_S = 2.0
# A fingerprint omits a part that has this value, so that it matches a release without the part.
IMPLIED_PARTS = {"quantization": "none", "kv cache dtype": "auto", "cache groups": "1"}


def head_start_s(priority: int) -> float:
    """Seconds that a priority adds to a request's age, in wait queues and for preemption."""
    return -priority * HEAD_START_PER_PRIORITY_S


def with_protocol(fingerprint: Mapping[str, str]) -> dict[str, str]:
    return {"protocol": PROTOCOL_VERSION, **fingerprint}


def mismatch(prefill: Mapping[str, str], decode: Mapping[str, str]) -> str:
    """Names each part in which two fingerprints differ. Empty if they are the same."""
    prefill, decode = {**IMPLIED_PARTS, **prefill}, {**IMPLIED_PARTS, **decode}
    differences = [
        f"{part} ({prefill.get(part)} on the prefill server, {decode.get(part)} on the decode node)"
        for part in sorted({*prefill, *decode})
        if prefill.get(part) != decode.get(part)
    ]
    return f"the fingerprints differ in {', '.join(differences)}" if differences else ""
