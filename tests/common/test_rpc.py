import asyncio
from unittest.mock import AsyncMock

import grpc
import pytest

from common.errors import invalid_field
from common.rpc import failures_as_status


async def test_a_caller_that_leaves_while_its_error_is_sent_ends_the_call_quietly():
    """It happens when the caller's deadline and the request's pass together."""
    context = AsyncMock(**{"abort.side_effect": grpc.aio.InternalError()})
    with pytest.raises(asyncio.CancelledError):
        async with failures_as_status(context):
            raise invalid_field("too late")
