"""The output of helper programs, line by line."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator

_MAX_LINE = 16 * 1024


async def lines_of(*command: str) -> AsyncGenerator[str, None]:
    process = await asyncio.create_subprocess_exec(
        *command, stdin=asyncio.subprocess.DEVNULL, stdout=asyncio.subprocess.PIPE, stderr=asyncio.subprocess.DEVNULL
    )
    assert process.stdout
    rest = b""
    try:
        while chunk := await process.stdout.read(65536):
            *whole, rest = (rest[:_MAX_LINE] + chunk).split(b"\n")
            for line in whole:
                yield line[:_MAX_LINE].decode(errors="replace")
        if rest:
            yield rest[:_MAX_LINE].decode(errors="replace")
    finally:
        if not process.stdout.at_eof():
            with contextlib.suppress(ProcessLookupError):
                process.kill()
        await process.communicate()
