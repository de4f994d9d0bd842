import codecs

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sandboxes.network import as_cidr, as_domain
from tests.api.support import query, refusal

BAD_OPTIONS = {
    "volumeMounts": {"volumeMounts": [{"name": "data", "path": "/data"}]},
    "mcp": {"mcp": {"server": {}}},
    "iam": {"iam": {"tokens": {"cloud": {}}}},
    "network.egressProxy": {"network": {"egressProxy": {"address": "proxy.test:1080"}}},
    "network.rules": {"network": {"rules": {"api.test": [{"transform": {"headers": {"a": "b"}}}]}}},
    "network.exposeLocalhostPorts": {"network": {"exposeLocalhostPorts": False}},
    "gpuCount": {"gpuCount": 1},
    "network.allowIn": {"network": {"allowIn": []}},
    "templateID": {"templateID": 7},
    "timeout": {"timeout": -1},
    "timeout:": {"timeout": "60"},
    "timeout: E": {"timeout": 10**30},
    "cpuCount": {"cpuCount": 0},
    "memoryMB": {"memoryMB": 16},
    "autoPause": {"autoPause": "yes"},
    "autoPauseMemory: It applies only": {"autoPauseMemory": False},
    "autoPauseMemory: Traffic": {"autoPause": True, "autoPauseMemory": False, "autoResume": {"enabled": True}},
    "pausedRetentionSeconds": {"pausedRetentionSeconds": 0},
    "metadata.n": {"metadata": {"n": 1}},
    "metadata.nul": {"metadata": {"nul": "a\0b"}},
    "metadata: At most 100 entries": {"metadata": {str(n): "" for n in range(101)}},
    "metadata: At most 65536 bytes": {"metadata": {"long": "é" * 40_000}},
    "'aenv.hibernate' is not known": {"metadata": {"aenv.hibernate": "5"}},
    "'aenv.hibernate_after_s' must be": {"metadata": {"aenv.hibernate_after_s": "soon"}},
    "'aenv.disk_mib_s' must be": {"metadata": {"aenv.disk_mib_s": "1.5"}},
    "'aenv.network_mib_s' must be": {"metadata": {"aenv.network_mib_s": "10001"}},
    "envVars: A variable's name": {"envVars": {"A=B": "c"}},
    "envVars: A name cannot be empty": {"envVars": {"": "c"}},
    "envVars: At most": {"envVars": {"LONG": "x" * 200_000}},
    "network.allowOut.0: '192.0.2.300'": {"network": {"allowOut": ["192.0.2.300"]}},
    "network.allowOut.0: '2001:db8::/32' is IPv6": {"network": {"allowOut": ["2001:db8::/32"]}},
    "network.denyOut.0: 'https://site.test/'": {"network": {"denyOut": ["https://site.test/"]}},
    "network.denyOut: Ensure": {"network": {"denyOut": ["192.0.2.1"] * 1001}},
    "network.dnsServers": {"network": {"dnsServers": ["dns.test"]}},
    "network.httpsPorts": {"network": {"httpsPorts": [49983]}},
    "network.maskRequestHost": {"network": {"maskRequestHost": "host\r\nX-Other: 1"}},
}


@pytest.mark.parametrize("complaint", BAD_OPTIONS)
def test_a_bad_or_unsupported_option_is_refused_by_name(gvisor, driver, complaint):
    before = query(gvisor, "SELECT count(*) FROM sandboxes_sandbox")
    for route in ("/sandboxes", "/v2/sandboxes"):
        response = driver.http.post(route, json={"templateID": "base", **BAD_OPTIONS[complaint]})
        assert complaint in refusal(response, 400)
    assert query(gvisor, "SELECT count(*) FROM sandboxes_sandbox") == before


def test_an_option_that_asks_for_nothing_passes(driver):
    driver.create(volumeMounts=[], mcp=None, metadata=None, network={"rules": {}, "exposeLocalhostPorts": True})


@pytest.mark.parametrize(
    "body",
    [b"{", b"[]", b"null", b"\xff\xfe", b'{"templateID": "\\ud800"}', b'{"timeout": NaN}', b'{"a":' * 100_000],
    ids=["cut short", "array", "null", "not UTF-8", "lone surrogate", "NaN", "deep"],
)
def test_malformed_json(driver, body):
    assert "request body" in refusal(driver.http.post("/v2/sandboxes", content=body), 400)


def test_a_chunked_body_with_a_bom_and_no_content_type_is_read(driver):
    pieces = iter([codecs.BOM_UTF8 + b'{"templateID":\r\n', b'"nosuch"}'])
    assert "'nosuch' not found" in refusal(driver.http.post("/v2/sandboxes", content=pieces), 404)


def test_an_oversized_body(driver):
    assert "limit" in refusal(driver.http.post("/v2/sandboxes", content=b" " * (2**20 + 1)), 413)


def test_unknown_routes_and_methods(driver):
    assert "/openapi.json" in refusal(driver.http.get("/nosuch"), 404)
    refusal(driver.http.get("/sandboxes/"), 404)
    assert "PATCH" in refusal(driver.http.patch("/v2/sandboxes"), 405)


@pytest.mark.parametrize(
    ("route", "feature"),
    [("/volumes", "volumes"), ("/volumes/v", "volumes"), ("/volumecontent/v/file", "volumes"), ("/secrets", "secrets")],
)
def test_unsupported_routes_are_refused_by_name(driver, route, feature):
    for method in ("GET", "POST", "DELETE"):
        assert f"does not support {feature}" in refusal(driver.http.request(method, route), 501)


@pytest.mark.parametrize(
    "parameters",
    [{"limit": 0}, {"state": "ended"}, {"nextToken": "é"}, {"order": "up"}, {"metadata": "a"}, {"colour": "red"}],
    ids=lambda parameters: next(iter(parameters)),
)
def test_a_bad_filter_is_refused_by_name(driver, parameters):
    assert next(iter(parameters)) in refusal(driver.http.get("/v2/sandboxes", params=parameters), 400)


@pytest.mark.parametrize(
    ("operation", "body", "complaint"),
    [
        ("fork", {"count": 101}, "count"),
        ("fork", {"count": 0}, "count"),
        ("timeout", {}, "timeout"),
        ("pause", {"memory": "no"}, "memory"),
        ("snapshots", {"name": "no spaces"}, "'no spaces'"),
        ("connect", {"memoryMB": 4096}, "To resize it"),
    ],
)
def test_a_refused_operation_leaves_the_sandbox_alone(gvisor, driver, bystander, operation, body, complaint):
    assert complaint in refusal(driver.post(bystander, operation, **body), 400)
    assert len(query(gvisor, "SELECT * FROM sandboxes_event WHERE sandbox_id = ?", bystander)) == 1


@pytest.mark.slow
@settings(derandomize=True, database=None, deadline=None)
@given(st.text("ab1.*-/:é_ \n", max_size=12) | st.ip_addresses().map(str) | st.text(max_size=12))
def test_a_destination_is_an_address_or_a_domain_but_never_both(entry):
    cidr, domain = as_cidr(entry), as_domain(entry)
    assert not (cidr and domain)
    if cidr:
        assert as_cidr(cidr) == cidr
    if domain:
        assert as_domain(domain) == domain
        assert set(domain) <= set("abcdefghijklmnopqrstuvwxyz0123456789.*-_")
