import asyncio
import threading
from contextlib import closing, contextmanager

import uvloop


@contextmanager
def running_loop():
    """An event loop in another thread, so that a test can be its servers' client."""
    with closing(uvloop.new_event_loop()) as loop:
        thread = threading.Thread(target=loop.run_forever)
        thread.start()
        try:
            yield loop
        finally:
            loop.call_soon_threadsafe(loop.stop)
            thread.join()


def run_in(loop, coroutine):
    return asyncio.run_coroutine_threadsafe(coroutine, loop).result(30)
