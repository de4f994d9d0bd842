"""`python -m aenv_site.gateway.exports FD ORDER` writes one archive to that descriptor, and prints the outcome.

It gives up when its standard input closes: the gateway has lost its client, or has died.
"""

import os
import signal
import sys
import threading

import msgspec

from aenv_site.startup import fast_imports, name_settings_module

name_settings_module()
with fast_imports():
    import django

    django.setup()
    from aenv_common.api.errors import ApiError
    from aenv_site.gateway.exports.outcome import Failed, Made
    from sandboxes.exports import links, making


def stop_when_unwanted(main_thread: int) -> None:
    os.read(sys.stdin.fileno(), 1)
    signal.pthread_kill(main_thread, signal.SIGTERM)


def main() -> None:
    # As an exception, so that the hidden sandbox is killed on the way out.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    threading.Thread(target=stop_when_unwanted, args=[threading.get_ident()], daemon=True).start()
    outcome: Made | Failed
    try:
        # Left open: closing it after a full disk would fail again.
        out = open(int(sys.argv[1]), "wb", closefd=False)  # noqa: SIM115
        outcome = Made(*making.export(msgspec.json.decode(sys.argv[2], type=links.Order), out))
    except ApiError as error:
        outcome = Failed(error.status, error.message, error.error_code, error.headers)
    sys.stdout.buffer.write(msgspec.json.encode(outcome))


main()
