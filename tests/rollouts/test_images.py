"""Tasks whose template is an image that has yet to be converted."""

import asyncio
import json

import pytest

from aenv.connection import Connection
from aenv.rollouts import InfrastructureError, Run, SetupError, Task, control, run_group
from tests.api.support import query
from tests.support.proxy import Proxy
from tests.support.waiting import wait_until
from tests.templates.conftest import registry  # noqa: F401
from tests.templates.images import Image, busybox_layer, new_name
from tests.templates.registries import serve

CONVERTING = (503, {}, json.dumps({"message": "converting", "error_code": "image_converting"}).encode())
OUTAGE = (503, {}, json.dumps({"message": "outage"}).encode())


def test_a_conversion_uses_up_no_patience_but_one_that_keeps_failing_does(monkeypatch):
    monkeypatch.setattr(control, "LONGEST_WAIT_S", 0.01)
    monkeypatch.setattr(control, "FIRST_WAIT_S", 0.01)

    async def call(answers, patience_s):
        with serve(lambda _: answers.pop(0) if answers else (200, {}, b"1")) as address:
            client = control.Control(Connection(f"http://{address}", address, "key"), patience_s)
            try:
                return await client.call("start", "GET", "/")
            finally:
                await client.close()

    assert asyncio.run(call([CONVERTING] * 5, 0)) == 1
    assert asyncio.run(call([OUTAGE, CONVERTING, OUTAGE], 0.001)) == 1
    with pytest.raises(InfrastructureError, match="outage"):
        asyncio.run(call([OUTAGE, CONVERTING] * 10, 0.001))


@pytest.mark.slow
def test_a_task_waits_out_its_registrys_quota_while_others_run(gvisor, registry, caplog):  # noqa: F811
    names = [new_name() for _ in range(2)]
    for name in names:
        registry.push(name, Image(busybox_layer(), Env=[f"NAME={name}"]))

    async def policy(episode):
        return (await episode.run("echo 42 >answer; echo $NAME")).stdout.strip()

    async def grader(copy):
        return float((await copy.run("read -r said <answer; [ $said = 42 ]")).ok)

    def builds(condition):
        sql = f"SELECT id FROM templates_app_build WHERE {condition} AND recipe LIKE ?"
        return query(gvisor, sql, f"%{proxy.address}%")

    async def main():
        ahead, held, missing = (
            Task(name, grader=grader, template=f"docker://{proxy.address}/{name}") for name in (*names, "missing")
        )
        async with Run(concurrency=1, patience_s=0) as run:
            run.expect([ahead, missing])
            await asyncio.to_thread(wait_until, lambda: len(builds("finished_at NOT NULL")) == 2)
            with pytest.raises(SetupError, match="has no tag"):
                await run_group(run, missing, policy, 1)
            proxy.limit("GET", "/manifests/", requests=0, period_s=3600)
            waiting = asyncio.create_task(run_group(run, held, policy, 1))
            await asyncio.to_thread(wait_until, lambda: "limiting our rate" in caplog.text)
            first = await run_group(run, ahead, policy, 1)
            assert not waiting.done()
            proxy.rules.clear()
            (parked,) = builds("waiting_for != ''")
            query(gvisor, "UPDATE templates_app_build SET due_at = created_at WHERE id = ?", parked["id"])
            return first, await waiting

    with Proxy(registry.address) as proxy:
        groups = asyncio.run(main())
    assert [(group.rewards, group.rollouts[0].result) for group in groups] == [([1], name) for name in names]
