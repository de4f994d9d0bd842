import sys

# asyncio loads OpenSSL if it can: megabytes in every snapshot, for nothing.
sys.modules["ssl"] = None  # type: ignore[assignment]

from .daemon import main  # noqa: E402

main()
