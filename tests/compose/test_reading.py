"""What a Compose file is read as. The expected values are those of `docker compose config`."""

import codecs
import json
import shlex
from contextlib import suppress

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from aenv.building import compose, plans
from aenv.building.compose.project import SERVICE_KEYS
from aenv.errors import CommandError
from templates_app.api.services import ComposeStack
from tests.support.examples import examples

REUSING_FOLDER = {"database": None, "suppress_health_check": list(HealthCheck)}
STACK = """\
version: "3.9"
name: shop
x-common: &common
  restart: no
  environment: {A: common}
services:
  main:
    <<: *common
    build: app
    ports: [22:22, "127.0.0.1:8080-8081:80-81/udp", {target: 90, published: "9090"}]
    depends_on:
      db: {condition: service_healthy}
    x-note: ${NOT_READ:?}
  db:
    <<: [*common]
    image: postgres:17
    restart: on-failure:3
    container_name: shop-db
    hostname: pg
    user: 70:70
    working_dir: /srv
    privileged: false
    networks: {default: {aliases: [database]}}
    expose: [5432]
    env_file: db.env
    command: >
      postgres -c
      'a b'
    healthcheck: {test: pg_isready, interval: 1m30s, timeout: 500ms, retries: 0}
    volumes:
      - rows:/data/
      - /scratch
      - ./db.env:/etc/db.env:ro,z
      - {type: volume, source: rows, target: /again, read_only: true}
volumes:
  rows:
"""
FILES = {"app/Dockerfile": "FROM python\nCOPY app.py /\n", "app/app.py": "", "db.env": "A=file\nB='two\nlines'\n"}


def test_every_supported_key_is_given_to_the_server(project):
    project.write(FILES)
    main, db = project.services(STACK).values()
    assert (main.line, main.image.base, db.line, db.image.base) == (7, "python", 14, "postgres:17")
    assert main.settings == {
        "env": {"A": "common"},
        "restart": "no",
        "aliases": [],
        "ports": [
            {"target": target, "published": published, "protocol": protocol, "line": 10}
            for target, published, protocol in [
                (22, 22, "tcp"),
                (80, 8080, "udp"),
                (81, 8081, "udp"),
                (90, 9090, "tcp"),
            ]
        ],
        "volumes": [],
        "dependsOn": {"db": "service_healthy"},
    }
    assert db.settings == {
        "command": ["postgres", "-c", "a b"],
        "env": {"A": "common", "B": "two\nlines"},
        "user": "70:70",
        "workdir": "/srv",
        "healthcheck": {"test": ["CMD-SHELL", "pg_isready"], "intervalS": 90, "timeoutS": 0.5},
        "restart": "on-failure",
        "maxRestarts": 3,
        "aliases": ["database", "shop-db"],
        "hostname": "pg",
        "ports": [{"target": 5432, "protocol": "tcp", "line": 24}],
        "volumes": [
            {"volume": "rows", "target": "/data", "readOnly": False},
            {"target": "/scratch", "readOnly": False},
            {"bind": "db.env", "target": "/etc/db.env", "readOnly": True},
            {"volume": "rows", "target": "/again", "readOnly": True},
        ],
        "dependsOn": {},
    }
    assert project.remarks == []


@pytest.mark.parametrize(
    "save",
    [
        lambda text: codecs.BOM_UTF8 + text.replace("\n", "\r\n").encode(),
        lambda text: text.encode("utf-16"),
        lambda text: text.rstrip("\n").encode(),
    ],
)
def test_how_the_files_were_saved_makes_no_difference(project, save):
    project.write(FILES)
    tidy = [each.settings for each in project.services(STACK).values()]
    project.write({name: save(text) for name, text in FILES.items()})
    assert [each.settings for each in project.services(save(STACK)).values()] == tidy


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        *[(each, each) for each in ("yes", "off", "22:22", "1.2.3", "$1 $ $(x)", "a#b")],
        *[("True", "true"), ("010", "8"), ("1.10", "1.1"), ("'1.10'", "1.10"), ("!!str 010", "010")],
        *[("$SET.${SET}x$$SET", "s.sx$SET"), ("${COMPOSE_PROJECT_NAME}", "myapp"), ("$DOLLAR", "$SET")],
        *[("${EMPTY-a}|${EMPTY:-b}|${UNSET-c}|${SET:-d}", "|b|c|s"), ("${EMPTY+a}|${EMPTY:+b}|${UNSET+c}", "a||")],
        *[("${UNSET:-${EMPTY:-{$SET}}}x", "{s}x"), ("${SET:-${UNSET:?}}", "s"), ("${EMPTY?}${SET:?}", "s")],
    ],
)
def test_values_are_typed_and_interpolated_as_in_compose(project, written, expected):
    variables = {"SET": "s", "EMPTY": "", "DOLLAR": "$SET"}
    assert project.main(f"environment:\n  A: {written}", variables=variables)["env"] == {"A": expected}
    assert project.remarks == []


def test_variables_come_from_the_caller_before_dot_env_and_never_from_this_process(project):
    lines = ["export A=1 # note", r'B="$A\n\$A \\ \d"', r"C='$A\\ \''", "D=$OWN $FILE", "GIVEN", "HOME", "OWN=lost"]
    project.write({".env": "GIVEN=lost\nFILE=${GIVEN}!\n", "a.env": "\n".join(lines), "b.env": "A=${A}2"})
    keys = """\
        env_file: [a.env, {path: b.env}, {path: absent.env, required: false}]
        environment: [OWN=a=b, FILE, PATH, "EMPTY=$PATH"]
    """
    assert project.main(keys, variables={"GIVEN": "g"})["env"] == {
        "A": "12",
        "B": "1\n$A \\ \\d",
        "C": "$A\\\\ '",
        "D": "a=b g!",
        "GIVEN": "g",
        "OWN": "a=b",
        "FILE": "g!",
        "EMPTY": "",
    }
    [remark] = project.remarks
    assert "compose.yaml, line 5: PATH is not set" in remark


@pytest.mark.parametrize(
    ("instructions", "keys", "expected"),
    [
        ("", "", {}),
        ("CMD a b", "", {"command": ["/bin/sh", "-c", "a b"]}),
        ('ENTRYPOINT ["e"]', "", {"entrypoint": ["e"]}),
        ("ENTRYPOINT []", "", {"entrypoint": []}),
        (
            'ENTRYPOINT ["e"]\nCMD ["c"]',
            r"""command: x "a\"\nb" '\n'""",
            {"entrypoint": ["e"], "command": ["x", 'a"\nb', "\\n"]},
        ),
        ('ENTRYPOINT ["e"]\nCMD ["c"]', "entrypoint: x", {"entrypoint": ["x"]}),
        ('CMD ["c"]', "command: null", {"command": ["c"]}),
        ('CMD ["c"]', "command: []", {"command": []}),
        ("HEALTHCHECK CMD a", "healthcheck: {disable: true}", {"healthcheck": {"test": ["NONE"]}}),
        ("HEALTHCHECK NONE", "healthcheck: {interval: 1s}", {"healthcheck": {"test": ["NONE"]}}),
        ("", "healthcheck: {interval: 1s}", {"healthcheck": {"intervalS": 1}}),
        (
            'HEALTHCHECK --interval=2s --start-period=1m --retries=9 CMD ["a"]',
            "healthcheck: {retries: 4}",
            {
                "healthcheck": {"test": ["CMD", "a"], "intervalS": 2, "startPeriodS": 60, "retries": 4}
                | {"timeoutS": 30, "startIntervalS": 5}
            },
        ),
    ],
)
def test_a_dockerfiles_commands_become_the_services_and_do_not_run_in_its_build(project, instructions, keys, expected):
    project.write({"Dockerfile": f"FROM x\n{instructions}"})
    [main] = project.services(f"services:\n  app:\n    build: .\n    {keys}").values()
    assert {key: main.settings[key] for key in {"entrypoint", "command", "healthcheck"} & {*main.settings}} == expected
    assert (main.image.start_command, main.image.ready_command, project.remarks) == (None, None, [])


def test_services_with_the_same_image_or_build_share_a_plan(project):
    project.write({"app/Dockerfile": "ARG BASE=x\nFROM $BASE AS early\nFROM z"})
    found = project.services("""\
        services:
          main: {image: mine}
          same: {build: ./app/, image: "mine:latest"}
          also: {build: {context: app, dockerfile: Dockerfile}}
          early: {build: {context: app, target: early, args: [BASE=y, SPARE=1]}}
          one: {image: redis}
          two: {image: "redis:latest"}
    """)
    assert [each.image.base for each in found.values()] == ["z", "z", "z", "y", "redis", "redis"]
    assert len({each.image for each in found.values()}) == 3
    assert "line 5: SPARE has no effect" in project.remarks[0]


def test_a_caller_can_define_the_main_service_and_the_file_adds_to_it(project):
    options = {
        "main_defaults": {"image": "x", "command": ["echo", "$A"], "user": "lost"},
        "main_env": {"A": "last"},
        "implied_volumes": ["logs"],
    }
    content = "services: {main: {user: me, environment: {A: a, B: b}, volumes: ['logs:/logs']}, db: {image: y}}"
    main, db = (each.settings for each in project.services(content, **options).values())
    assert (main["command"], main["user"], main["env"]) == (["echo", "$A"], "me", {"A": "last", "B": "b"})
    assert ("command" in db, db["env"]) == (False, {})
    assert list(project.services("services: {db: {image: y}}", **options)) == ["db", "main"]


def test_only_what_is_bound_is_sent_with_links_as_links(project):
    project.write({"conf/site/a": "a", "conf/other": "", "real/b": "b", ".dockerignore": "conf"})
    (project.folder / "conf/site/out").symlink_to("../../../secret")
    (project.folder / "linked").symlink_to("real")
    stack = project.plan(
        "services: {a: {image: x, volumes: [./conf/site:/a, ./conf/site/a:/b, ./linked/b:/c, ./new/d:/d]}}"
    ).base
    assert [each["bind"] for each in stack.services[0].settings["volumes"]] == [
        "conf/site",
        "conf/site/a",
        "real/b",
        "new/d",
    ]
    assert [(each.header.name, each.header.size) for each in stack.bound] == [
        *[("conf", 0), ("conf/site", 0), ("conf/site/a", 1), ("conf/site/out", 0)],
        *[("real", 0), ("real/b", 1), ("new", 0), ("new/d", 0)],
    ]
    assert "./new/d does not exist" in project.remarks[0]


@pytest.mark.parametrize("key", ["volumes: ['{}:/a']", "env_file: {}", "build: {{dockerfile: {}}}", "build: {}"])
@pytest.mark.parametrize("path", ["../secret", "./link", "./up/secret", "~/secret", "$ABOVE/secret"])
def test_nothing_outside_the_context_is_read(project, key, path):
    (project.folder / "link").symlink_to("../secret")
    (project.folder / "up").symlink_to("..")
    with pytest.raises(CommandError, match=r"line 4: .* leads outside the context"):
        project.main(key.format(path), variables={"ABOVE": str(project.folder.parent)})


def test_a_wider_context_can_be_named_and_dot_env_is_held_to_it_too(project):
    (project.folder / ".env").symlink_to("../secret")
    with pytest.raises(CommandError, match=r"\.env is a link to outside"):
        project.main("")
    main = project.main("volumes: [.:/a, ..:/b]\nenvironment: [KEY]", context=project.folder.parent)
    assert ([each["bind"] for each in main["volumes"]], main["env"]) == (["My App", "."], {"KEY": "hunter2"})


def test_the_digest_follows_the_content_and_not_the_folder_or_the_lines(project):
    project.write(FILES)
    digests = [plans.digest_of(project.plan(STACK))]
    project.folder = project.folder.rename(project.folder.with_name("moved"))
    assert plans.digest_of(project.plan(f"# moved\n{STACK}")) == digests[0]
    for name, text in FILES.items():
        project.write({name: text + ("USER a" if "Dockerfile" in name else "#")})
        digests.append(plans.digest_of(project.plan(STACK)))
    digests += [
        plans.digest_of(project.plan(STACK, main="db")),
        plans.digest_of(project.plan(STACK.replace("17", "18"))),
    ]
    assert len(set(digests)) == 6


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("privileged: true", "4: privileged is not supported in main. Remove it"),
        ("enviroment: {}", "4: enviroment is not supported in main. Did you mean environment"),
        ("build:\n  ssh: [default]", "5: ssh is not supported in build"),
        ("build: https://example.invalid/a.git", "4: a context from a URL"),
        ("build: .", "4: there is no file .*Dockerfile"),
        ("build:\n  dockerfile_inline: |\n    FROM x\n    ONBUILD RUN a", "7: ONBUILD is not supported"),
        ("platform: linux/arm64", "4: platform takes linux/amd64"),
        ("image: y", "4: image is already given on line 3"),
        ("user: a\n\tb: c", "5: .*indent with spaces"),
        ("user: \x07", "4: YAML allows no control character"),
        ('user: "\\0"', "4: user holds a NUL"),
        ("ports: !reset []", "4: the tag !reset is not supported"),
        ("x-a: &a [*a]", r"4: \*a needs an anchor"),
        ("x-a: " + "[" * 50 + "]" * 50, "4: this is nested more than 40 deep"),
        (
            "x-0: &a0 a\n" + "".join(f"x-{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(20)),
            "10: with its alias",
        ),
        ("user: ${A:?who}", r"4: A needs a value \(who\)"),
        ("user: ${A:-", r"4: a \${ is not closed"),
        ("user: ${A/b/c}", r"4: \${ must be followed"),
        ("user: " + "${A:-" * 30 + "}" * 30, "4: variables are nested"),
        ("command: a && b", "4: command has a stray &. No shell reads it"),
        ("command: a 'b", "4: command has a stray '. Close it"),
        ("environment:\n  - A: b", "5: environment takes text"),
        ("env_file: absent", "4: there is no file"),
        ("working_dir: app", "4: working_dir takes an absolute path"),
        ("restart: false", "4: restart takes no, always"),
        ("healthcheck:\n  interval: 5", "5: interval takes a duration with its unit"),
        ("healthcheck: {test: [curl, x]}", "4: test takes a command"),
        ("depends_on: [db]", "4: the file has no service 'db'"),
        ("depends_on: [main]", "4: depends_on goes in a circle, main -> main"),
        ("volumes: ['rows:/a']", "4: the file has no volume 'rows'"),
        ("volumes:\n  - /a\n  - /a/", "6: the service already has a volume at /a"),
        ("volumes: [" + "/a," * 101 + "]", "4: a service may have 100 volumes"),
        ("volumes: [/proc/a]", "4: nothing can be mounted at /proc/a"),
        ("volumes: ['.:/a:shared']", "4: a volume's mode takes ro"),
        ("volumes: [{type: tmpfs, target: /a}]", "4: type takes volume or bind"),
        ("volumes: [{type: bind, source: absent, target: /a}]", "4: absent is not a file or a folder"),
        ("ports: [70000]", "4: 70000 is not a port"),
        ("ports: ['10.0.0.1:80:80']", "4: ports takes"),
        ("ports: ['80:81', '80:82']", "4: port 80 is already published"),
        ("networks: [back]", "4: the file has no network 'back'"),
    ],
    ids=lambda text: text[:30],
)
def test_a_services_fault_is_named_with_its_line(project, keys, message):
    with pytest.raises(CommandError, match=f"compose.yaml, line {message}"):
        project.main(keys)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "line 1: the file has 0 services"),
        ("web:\n  image: x", "line 1: web is not supported in the file"),
        ("services: {a: {image: x}}\n---\nservices: {}", "line 3: a second YAML document"),
        ("services:\n  a/b: {image: x}", "line 2: a service's name takes"),
        ("services:\n  a:", "line 2: the service a has no image"),
        ("services: {a: {image: x}, b: {image: x}}", "no service 'main'. With --service, name .*: a, b"),
        ("services: {a: {image: x}}\nvolumes:\n  v: {external: true}", "line 3: external is not supported"),
        ("services: {a: {image: x}}\nnetworks:\n  n: {internal: true}", "line 3: internal is not supported"),
        (
            "services:\n  main: {image: x}\n  b: {image: x, networks: [n]}\nnetworks: {n: }",
            "line 3: networks that keep b from main",
        ),
        (
            "services:\n  main: {image: x, ports: ['81:82']}\n  b:\n    image: x\n    ports: ['81:80']",
            "line 5: port 81 is already published on line 2",
        ),
        (
            "services:\n  main: {image: x, depends_on: {b: {condition: service_healthy}}}\n"
            "  b: {image: x, healthcheck: {test: [NONE]}}",
            "line 2: main waits for b to be healthy",
        ),
        ("services: {a: {build: app}}", "app/Dockerfile, line 2: cannot copy 'absent'"),
        ("services: {a: {image: x, env_file: bad.env}}", "bad.env, line 4: this is not NAME=VALUE"),
        ("services: {a: {image: x, env_file: bomb.env}}", r"bomb.env, line 2\d: the values come to over 16 MiB"),
    ],
)
def test_a_files_fault_is_named_with_its_line(project, content, message):
    project.write(
        {"app/Dockerfile": "FROM x\nCOPY absent /", "bad.env": "A=1\n\n\nB='", "bomb.env": "A=a\n" + "A=$A$A\n" * 60}
    )
    with pytest.raises(CommandError, match=message):
        project.plan(content)


def test_a_folders_override_file_is_not_passed_over(project):
    project.write({"docker-compose.yml": "", "compose.yaml": ""})
    assert compose.find_in(project.folder).name == "compose.yaml"
    project.write({"compose.override.yml": ""})
    with pytest.raises(CommandError, match=r"compose\.override\.yml is not supported"):
        compose.find_in(project.folder)


WORDS = st.text("ab $'\"\\{}:#\n\t&é", max_size=6)


@settings(examples(500), **REUSING_FOLDER)
@given(st.lists(WORDS, max_size=4))
def test_quoted_words_come_back_as_they_were(project, words):
    line = json.dumps(shlex.join(words).replace("$", "$$"))
    assert project.main(f"command: {line}")["command"] == words


PIECES = [
    "",
    "0",
    "80",
    "-",
    ":",
    "/",
    ".",
    "a",
    "db",
    "ro",
    "1s",
    "$",
    "${A",
    "}",
    "'",
    "CMD",
    "true",
    "bind",
    "=",
    " ",
]
INNER_KEYS = ["test", "interval", "type", "source", "target", "published", "db", "condition", "path", "default", "<<"]
TEXTS = st.lists(st.sampled_from(PIECES), max_size=4).map("".join)
VALUES = st.recursive(
    st.none() | TEXTS,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(INNER_KEYS), inner, max_size=3),
    max_leaves=4,
)


@settings(examples(1500), **REUSING_FOLDER)
@given(st.sampled_from(SERVICE_KEYS), VALUES)
def test_any_file_is_refused_here_or_else_accepted_by_the_server(project, key, value):
    with suppress(CommandError):
        found = project.services(json.dumps({"services": {"main": {"image": "x", key: value}, "db": {"image": "x"}}}))
        form = ComposeStack(data={"services": [{"name": n, "template": "t"} | s.settings for n, s in found.items()]})
        assert form.is_valid(), form.errors
