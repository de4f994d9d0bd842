import asyncio

import pytest

from hostagent import loops


@pytest.mark.parametrize("error", [OSError("sandbox abc"), asyncio.CancelledError()])
def test_a_loop_that_fails_is_started_again_and_reported_for_a_while(monkeypatch, error):
    monkeypatch.setattr(loops, "FIRST_RESTART_DELAY_S", 0)
    kept, errors, restarted = loops.Loops(), [error], asyncio.Event()

    async def loop():
        if errors:
            raise errors.pop()
        restarted.set()
        await asyncio.Event().wait()

    async def run_and_stop():
        task = asyncio.create_task(kept.keep_running("meter", loop))
        await restarted.wait()
        task.cancel()
        await asyncio.wait([task])
        assert task.cancelled()

    asyncio.run(run_and_stop())
    (trouble,) = kept.troubles()
    assert f"'meter' failed with {type(error).__name__}," in trouble
    assert "abc" not in trouble
    monkeypatch.setattr(loops, "RECOVERED_AFTER_S", 0)
    assert kept.troubles() == []
