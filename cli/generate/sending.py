"""Sends one request of a batch, retrying while the server is busy or briefly unreachable."""

import math
import random
import threading
import time
from typing import Any

from kvrelay.client import Client
from kvrelay.completion import Completion
from kvrelay.errors import BusyError, Error, retry_delay
from kvrelay.v1 import inference_pb2 as pb
from kvrelay.v1.errors_pb2 import ERROR_REASON_DRAINING, ERROR_REASON_NO_DECODE_NODE

BUSY_LIMIT_S = 600.0
ABSENT_LIMIT_S = 10.0
NODELESS_LIMIT_S = 120.0  # long enough for a decode node to restart
MAX_NODE_FAULTS = 2  # kept low, since the request itself may be causing the faults
PAUSE_S = 0.25
MAX_PAUSE_S = 5.0


class Sender:
    """Shared by all threads. The retry limits count from the first error after the last success."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self._failing_since: dict[str, float] = {}
        self._stopped = threading.Event()
        self.gave_up = False

    def send(
        self, request: pb.GenerateRequest, *, echo: bool = False, add_special_tokens: bool = True
    ) -> Completion:
        """Raises `kvrelay.Error` if the error is not retryable, or the retries run out."""
        faults = 0
        while True:
            try:
                completion = self._complete(
                    request, echo=echo, add_special_tokens=add_special_tokens
                )
            except Error as error:
                kind = self._classify(error)
                faults += kind == "fault"
                if faults > MAX_NODE_FAULTS or not self._wait_after(error, kind):
                    raise
            else:
                self._failing_since.clear()
                return completion

    def stop(self) -> None:
        """Cancels every running request and every pending retry."""
        self._stopped.set()
        self._client.close()

    def _complete(
        self, request: pb.GenerateRequest, *, echo: bool, add_special_tokens: bool
    ) -> Completion:
        client, prompt = self._client, request.prompt
        fields: Any = {field.name: value for field, value in request.ListFields()} | {"whole": True}
        if prompt and not add_special_tokens:
            fields["token_ids"] = {
                "ids": client.tokenize(fields.pop("prompt"), add_special_tokens=False)
            }
        completion = client.complete(**fields)
        if echo:
            prompt = prompt or client.detokenize(request.token_ids.ids, keep_special_tokens=True)
            for choice in completion.choices:
                choice.text = prompt + choice.text
        return completion

    def _classify(self, error: Error) -> str:
        """Returns "busy", "absent", "nodeless" or "fault", or "" if the error is not retryable."""
        if error.code().name != "UNAVAILABLE":
            return "busy" if isinstance(error, BusyError) else ""
        if error.reason in (0, ERROR_REASON_DRAINING):
            return "absent"
        try:
            server = self._client.server_info()
        except Error:
            return "absent"
        # If every node is up, waiting will not bring one that suits this request.
        down = server.why_not_ready or any(node.why_unusable for node in server.decode_nodes)
        return "nodeless" if down and error.reason == ERROR_REASON_NO_DECODE_NODE else "fault"

    def _wait_after(self, error: Error, kind: str) -> bool:
        """Sleeps before a retry. Returns False if the request should not be retried."""
        if kind != "absent":
            self._failing_since.pop("absent", None)
        if not kind:
            return False
        limits_s = {"absent": ABSENT_LIMIT_S, "nodeless": NODELESS_LIMIT_S, "busy": BUSY_LIMIT_S}
        now = time.monotonic()
        if now - self._failing_since.setdefault(kind, now) >= limits_s.get(kind, math.inf):
            self.gave_up = True
            return False
        pause_s = min(retry_delay(error) or PAUSE_S, MAX_PAUSE_S)
        return not self._stopped.wait(pause_s * random.uniform(0.5, 1.5))
