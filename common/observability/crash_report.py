"""The report that a server logs when its engine dies, and on SIGQUIT."""

import json
import logging
import sys
import threading
import traceback

log = logging.getLogger(__name__)

MAX_REPORTED_REQUESTS = 32  # a report lists up to this many ended requests, and as many live ones


def log_report(cause: str, requests: list[dict[str, str]]) -> None:
    """Logs `requests` and all stacks. Stacks show no values, so the only client data is ids."""
    lines = [f"crash report: {cause}", "recent requests, oldest first:"]
    lines += [f"  {json.dumps(facts)}" for facts in requests]
    frames = sys._current_frames()
    for thread in threading.enumerate():
        if frame := frames.get(thread.ident or 0):
            lines += [f"thread {thread.name}:", "".join(traceback.format_stack(frame)).rstrip()]
    log.error("%s", "\n".join(lines), extra={"multiline": True})
