import sys

# asyncio loads OpenSSL if it can. The daemon never uses it, and it would add megabytes to every snapshot.
sys.modules["ssl"] = None  # type: ignore[assignment]

if sys.argv[1:] == ["keeper"]:
    from .services.keeper import main
else:
    from .daemon import main

main()
