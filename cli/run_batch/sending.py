"""Sends a batch's lines, and writes their results in input order."""

import asyncio
import contextlib
import json
import random
import time
from collections import deque
from collections.abc import Iterable
from typing import IO

import aiohttp
import click

from cli.generate.batch import WINDOW
from cli.generate.progress import Progress
from cli.generate.sending import (
    ABSENT_LIMIT_S,
    BUSY_LIMIT_S,
    MAX_NODE_FAULTS,
    NODELESS_LIMIT_S,
    PAUSE_S,
)
from cli.run_batch.files import Json, Line

LIMITS_S = {
    "is full": BUSY_LIMIT_S,
    "is not ready": NODELESS_LIMIT_S,
    "does not answer": ABSENT_LIMIT_S,
}


class BatchRun:
    """A server that stays unavailable ends the run, and fails no line."""

    def __init__(self, session: aiohttp.ClientSession, url: str, *, concurrency: int) -> None:
        self._session, self._url, self._concurrency = session, url, concurrency
        self._slots = asyncio.Semaphore(concurrency)
        self._failing_since: dict[str, float] = {}

    async def check_server(self) -> None:
        try:
            async with self._session.get(f"{self._url}/v1/models") as response:
                if response.status not in (200, 503):
                    text = f"{response.status}: {await response.text(errors='replace'):.300}"
                    raise click.ClickException(f"{self._url} answers {text}")
        except aiohttp.ClientError as error:
            raise click.ClickException(
                f"no server answers at {self._url}: start one with `kvrelay up`, set --host and "
                f"--http-port, or give --model ({error})"
            ) from None

    async def answer(self, lines: Iterable[Line], sink: IO[bytes], progress: Progress) -> None:
        running: deque[asyncio.Task[bytes]] = deque()

        async def write_oldest() -> None:
            sink.write(await running[0])
            running.popleft()
            sink.flush()

        try:
            for line in lines:
                while running and (running[0].done() or len(running) >= WINDOW * self._concurrency):
                    await write_oldest()
                running.append(asyncio.create_task(self._answer(line, progress)))
            while running:
                await write_oldest()
        finally:  # Keep what has finished, for the next run.
            for task in running:
                if not task.cancel() and not task.cancelled() and not task.exception():
                    sink.write(task.result())

    async def _answer(self, line: Line, progress: Progress) -> bytes:
        error: Json = {"code": "invalid_request", "message": line.problem}
        response, tokens = None, 0
        if not line.problem:
            async with self._slots:
                response = await self._send(line)
            cause, usage = (response["body"].get(name) or {} for name in ("error", "usage"))
            tokens = usage.get("completion_tokens") or usage.get("output_tokens", 0)
            error = {name: cause.get(name) for name in error}
        if failed := not response or response["status_code"] != 200:
            progress.say(f"line {line.number}: {error['message']}")
        progress.count(failed=failed, tokens=tokens)
        return line.result(response, error if failed else None)

    async def _send(self, line: Line) -> Json:
        faults = 0
        while True:
            try:
                response = await self._post(line)
                trouble = await self._trouble(response)
            except aiohttp.ClientError:
                trouble = "does not answer"
            faults += trouble == "fault"
            if not trouble or faults > MAX_NODE_FAULTS:
                self._failing_since.clear()
                return response
            since = self._failing_since.setdefault(trouble, time.monotonic())
            if trouble in LIMITS_S and time.monotonic() - since > LIMITS_S[trouble]:
                raise click.ClickException(f"{self._url} {trouble}. Run this again to continue.")
            await asyncio.sleep(PAUSE_S * random.uniform(1, 3))

    async def _post(self, line: Line) -> Json:
        headers = {"Content-Type": "application/json"}
        async with self._session.post(
            self._url + line.url, data=line.body, headers=headers
        ) as reply:
            text = await reply.text(errors="replace")
        self._failing_since.pop("does not answer", None)
        status, body = reply.status, None
        with contextlib.suppress(ValueError):
            body = json.loads(text)
        # A proxy's reply may have any form.
        if not (isinstance(body, dict) and (status == 200 or isinstance(body.get("error"), dict))):
            body = {"error": {"code": "invalid_response", "message": text[:300]}}
            status = 502 if status == 200 else status
        return {
            "status_code": status,
            "request_id": reply.headers.get("X-Request-Id", ""),
            "body": body,
        }

    async def _trouble(self, response: Json) -> str:
        """A key of `LIMITS_S`, "fault" if a decode node failed it, or "" if it is final."""
        if response["status_code"] == 429:
            return "is full"
        if (
            response["status_code"] != 503
            or response["body"]["error"].get("code") == "fatal_to_nodes"
        ):
            return ""
        async with self._session.get(f"{self._url}/ready") as ready:
            return "fault" if ready.ok else "is not ready"
