"""Gets the answer to one request of many, waiting out a busy server and a short absence."""

import random
import threading
import time

from kvrelay.client import Client
from kvrelay.completion import Completion
from kvrelay.errors import BusyError, Error, retry_delay
from kvrelay.v1 import inference_pb2 as pb
from kvrelay.v1.errors_pb2 import ERROR_REASON_DRAINING

BUSY_LIMIT_S = 600.0
ABSENT_LIMIT_S = 10.0
PAUSE_S = 0.25
LONGEST_PAUSE_S = 5.0


def is_absence(error: Error) -> bool:
    return error.code().name == "UNAVAILABLE" and error.reason in (0, ERROR_REASON_DRAINING)


class Sender:
    """Threads share it. Its limits count from the first refusal since any request was answered."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self._since: dict[str, float] = {}
        self._stopped = threading.Event()
        self.gave_up = False

    def send(self, request: pb.GenerateRequest) -> Completion:
        """Raises `kvrelay.Error`."""
        fields = {field.name: value for field, value in request.ListFields()} | {"whole": True}
        while True:
            try:
                completion = self._client.complete(**fields)  # type: ignore[arg-type]
            except Error as error:
                if not self._wait_after(error):
                    raise
            else:
                self._since.clear()
                return completion

    def stop(self) -> None:
        """Cancels whatever runs or waits."""
        self._stopped.set()
        self._client.close()

    def _wait_after(self, error: Error) -> bool:
        """False if the request should not be sent again."""
        if is_absence(error):
            trouble, limit_s = "absent", ABSENT_LIMIT_S
        else:
            self._since.pop("absent", None)
            if not isinstance(error, BusyError):
                return False
            trouble, limit_s = "busy", BUSY_LIMIT_S
        now = time.monotonic()
        if now - self._since.setdefault(trouble, now) >= limit_s:
            self.gave_up = True
            return False
        pause_s = min(retry_delay(error) or PAUSE_S, LONGEST_PAUSE_S)
        return not self._stopped.wait(pause_s * random.uniform(0.5, 1.5))
