"""Names and ports. Whether two services can listen on one port depends on the runtime, so the guest checks that."""

from collections.abc import Mapping

from aenv.building.compose.document import Value, declared
from aenv.client.api import Json

HOST_NAME = r"\w[\w.-]{0,62}"
MAX_PORTS = 100
_RANGE = "([0-9]{1,5})(?:-([0-9]{1,5}))?"
# A sandbox's ports are reached through the gateway, for which all of these are the same.
_ADDRESS = r"0\.0\.0\.0|127\.0\.0\.1|\[?::1?\]?"
_SHORT_PORT = rf"(?:(?:(?:{_ADDRESS}):)?([0-9-]*):)?([0-9-]+)(?:/(tcp|udp))?"


class Network:
    def __init__(self, section: Value | None) -> None:
        networks = section.entries() if section else {}
        for network in networks.values():
            if driver := network.fields("driver", "name").get("driver"):
                driver.choice("bridge")
        self._declared = {"default", *networks}
        self._joined: dict[str, set[str]] = {}
        # The line of each published port and protocol.
        self._published: dict[tuple[int, str], int] = {}

    def join(self, service: Value, fields: Mapping[str, Value]) -> Json:
        """Gives the service's names and ports, as the server takes them."""
        aliases = self._join_networks(service, fields.get("networks"))
        aliases += [fields["container_name"]] if "container_name" in fields else []
        ports = [port for each in _items(fields, "expose") for port in _exposed(each)]
        ports += [port for each in _items(fields, "ports") for port in _published(each)]
        distinct = {(port["target"], port.get("published"), port["protocol"]): port for port in ports}
        if len(distinct) > MAX_PORTS:
            raise service.error(f"{service.name} lists more than {MAX_PORTS} ports. Unlisted ones can be reached too")
        for port in distinct.values():
            if "published" in port:
                self._publish(service, port)
        settings: Json = {"aliases": list(dict.fromkeys(map(_host_name, aliases))), "ports": list(distinct.values())}
        return settings | ({"hostname": _host_name(fields["hostname"])} if "hostname" in fields else {})

    def _join_networks(self, service: Value, section: Value | None) -> list[Value]:
        """Gives the aliases."""
        if section and section.is_list:
            named, aliases = {each.text(): each for each in section.items()}, []
        else:
            named = section.entries() if section else {}
            aliases = [alias for each in named.values() for alias in _items(each.fields("aliases"), "aliases")]
        joined = {declared(name, self._declared, "network", at) for name, at in named.items()} or {"default"}
        for other, theirs in self._joined.items():
            if not joined & theirs:
                raise (section or service).error(
                    f"networks that keep {service.name} from {other} are not supported: all services share one. "
                    "Put the two on a network together"
                )
            if other.lower() == service.name.lower():
                raise service.error(f"{service.name} and {other} are the same host name. Rename one")
        self._joined[service.name] = joined
        return aliases

    def _publish(self, service: Value, port: Json) -> None:
        key = port["published"], port["protocol"]
        if key in self._published:
            message = f"port {port['published']} is already published on line {self._published[key]}. Choose another"
            raise service.at_line(port["line"]).error(message)
        self._published[key] = port["line"]


def _items(fields: Mapping[str, Value], key: str) -> list[Value]:
    return fields[key].items() if key in fields else []


def _host_name(value: Value) -> str:
    return value.matching(HOST_NAME, "a name of up to 63 letters, digits, dots and dashes")[0]


def _exposed(entry: Value) -> list[Json]:
    found = entry.matching("([0-9-]+)(?:/(tcp|udp))?", "PORT[/udp]")
    return _ports(entry, "", found[1], found[2])


def _published(entry: Value) -> list[Json]:
    if not entry.is_mapping:
        return _ports(entry, *entry.matching(_SHORT_PORT, "[127.0.0.1:][PUBLISHED:]PORT[/udp]").groups())
    fields = entry.fields("target", "published", "protocol", "host_ip", "mode", "name")
    if "target" not in fields:
        raise entry.error("a port needs `target`. Add it")
    if "host_ip" in fields:
        fields["host_ip"].matching(_ADDRESS, "127.0.0.1 or 0.0.0.0")
    if "mode" in fields:
        fields["mode"].choice("ingress", "host")
    protocol = fields["protocol"].choice("tcp", "udp") if "protocol" in fields else None
    return _ports(entry, fields["published"].text() if "published" in fields else "", fields["target"].text(), protocol)


def _ports(entry: Value, published: str | None, target: str, protocol: str | None) -> list[Json]:
    ports: list[Json] = [
        {"target": number, "protocol": protocol or "tcp", "line": entry.line} for number in _numbers(entry, target)
    ]
    # Docker would choose any free port for these, so nothing can rely on which.
    if published in (None, "", "0"):
        return ports
    outer = _numbers(entry, published or "")
    if len(ports) not in (1, len(outer)):
        raise entry.error(f"the ranges {published} and {target} differ in length. Make them equal")
    return [port | {"published": number} for port, number in zip(ports, outer, strict=False)]


def _numbers(entry: Value, text: str) -> range:
    first, last = entry.holding(text, entry.name).matching(_RANGE, "a port or a range").groups()
    numbers = range(int(first), int(last or first) + 1)
    if not (0 < len(numbers) <= MAX_PORTS and numbers[0] > 0 and numbers[-1] < 2**16):
        raise entry.error(f"{text} is not a port from 1 to 65535, or a range of up to {MAX_PORTS}. Correct it")
    return numbers
