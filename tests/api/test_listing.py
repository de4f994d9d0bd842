import json
import uuid
from contextlib import closing

import pytest
from e2b import Sandbox, SandboxQuery

from tests.api.support import Driver

AWKWARD = {"a b&c=d": "50% + é/?#", "0": "", 'quo"te.$': "x"}


@pytest.fixture(scope="module")
def fleet(gvisor):
    """A filter that matches three sandboxes, and their IDs, oldest first. The second is paused."""
    run = uuid.uuid4().hex
    with closing(Driver(gvisor)) as driver:
        ids = [driver.create(metadata={"run": run, **more}) for more in (AWKWARD, {}, {})]
        driver.do(ids[1], "pause")
        yield f"run={run}", ids


def ids_of(listed):
    return [each["sandboxID"] for each in listed]


@pytest.mark.parametrize(("order", "step"), [("asc", 1), ("desc", -1)])
def test_pages_hold_each_sandbox_once(driver, fleet, order, step):
    run, ids = fleet
    parameters = {"metadata": run, "order": order, "limit": 2}
    first = driver.http.get("/v2/sandboxes", params=parameters)
    last = driver.http.get("/v2/sandboxes", params=parameters | {"nextToken": first.headers["X-Next-Token"]})
    assert ids_of(first.json() + last.json()) == ids[::step]
    assert "X-Next-Token" not in last.headers


def test_filters(driver, fleet):
    run, (first, paused, last) = fleet

    def found(**filters):
        return ids_of(driver.get("/v2/sandboxes", metadata=run, **filters))

    assert found(state="paused") == [paused]
    assert found(state="running") == ids_of(driver.get("/sandboxes", metadata=run)) == [last, first]
    assert found(state="running,paused") == found(state=["running", "paused"]) == [last, paused, first]
    assert found(startedAfter=driver.detail(paused)["startedAt"]) == [last, paused]
    assert found(template="base") == found(template=driver.detail(last)["templateID"]) == found()
    assert found(template="other") == []


def test_awkward_metadata_survives_the_sdks_encoding(gvisor, fleet):
    _, ids = fleet
    for metadata in [AWKWARD, *({key: value} for key, value in AWKWARD.items())]:
        (found,) = Sandbox.list(SandboxQuery(metadata=metadata), **gvisor.sdk_options).next_items()
        assert found.sandbox_id == ids[0]
        assert found.metadata.items() >= AWKWARD.items()
    assert Sandbox.list(SandboxQuery(metadata=AWKWARD | {"0": "other"}), **gvisor.sdk_options).next_items() == []


COUNT_QUERIES = """
import json
from django.db import connection
from django.test import Client
from django.test.utils import CaptureQueriesContext

client, counts = Client(headers={"X-API-Key": KEY}), {}

def call(name, method, path, body=None):
    with CaptureQueriesContext(connection) as queries:
        response = client.generic(method, path, json.dumps(body) if body is not None else "")
    assert response.status_code < 300, response.content
    counts[name] = sum(query["sql"] not in ("BEGIN IMMEDIATE", "COMMIT") for query in queries)
    return response

call("list one", "GET", "/v2/sandboxes?limit=1")
call("list one", "GET", "/v2/sandboxes?limit=1")
call("list all", "GET", "/v2/sandboxes")
path = "/sandboxes/" + call("create", "POST", "/v2/sandboxes", {"templateID": "base"}).json()["sandboxID"]
call("pause", "POST", path + "/pause")
call("resume", "POST", path + "/connect")
call("connect", "POST", path + "/connect")
call("kill", "DELETE", path)
print(json.dumps(counts))
"""


@pytest.mark.slow
def test_lists_and_hot_paths_take_few_queries(gvisor, fleet):
    counts = json.loads(gvisor.python(f"KEY = {gvisor.api_key!r}\n{COUNT_QUERIES}"))
    # Now and then a request also notes that its key was used.
    allowed = {"list one": 2, "list all": 2, "create": 9, "pause": 8, "resume": 8, "connect": 3, "kill": 6}
    assert all(counts[name] <= most + 1 for name, most in allowed.items()), counts
