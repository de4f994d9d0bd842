"""What a Dockerfile is read as. test_build.py has real builds."""

import codecs
import subprocess
from contextlib import suppress

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from aenv.building import dockerfile, images, words
from aenv.errors import CommandError
from templates_app.builder import variables

QUICK = settings(derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck))
TIDY = """\
# A comment
ARG TAG=1
FROM image:$TAG
RUN echo a \\
    # inside
    && echo b
RUN <<END
echo c
END
CMD ["serve", "a b"]
"""


@pytest.fixture
def read(tmp_path):
    def read(content, **options):
        path = tmp_path / "Dockerfile"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return dockerfile.read(path, **{"remark": print} | options)

    return read


def output_of(step):
    return subprocess.run(["bash", "-c", step.args[0]], capture_output=True, text=True, check=True).stdout


@pytest.mark.parametrize(
    "saved",
    [
        TIDY.encode(),
        codecs.BOM_UTF8 + TIDY.replace("\n", "\r\n").encode(),
        TIDY.replace("\n", "\r\n").encode("utf-16"),
        TIDY.replace("FROM", "  from").replace("RUN", "run").replace("\\\n", "\\  \n").rstrip().encode(),
    ],
)
def test_it_reads_the_same_however_it_was_saved(read, saved):
    plan = read(saved)
    assert (plan.base, plan.start_command) == ("image:1", "serve 'a b'")
    assert [(step.line, output_of(step)) for step in plan.steps] == [(4, "a\nb\n"), (7, "c\n")]


@pytest.mark.parametrize(
    ("saved", "cause"),
    [
        ("FROM x\n# é\n".encode("latin-1"), "line 2: this is not UTF-8"),
        (TIDY.encode("utf-16-le"), "NUL bytes"),
    ],
    ids=["latin-1", "utf-16-le"],
)
def test_another_encoding_is_refused_with_the_remedy(read, saved, cause):
    with pytest.raises(CommandError, match=f"{cause}.* as UTF-8"):
        read(saved)


def test_arguments_reach_run_but_not_the_template(read):
    text = 'ARG A=outer\nARG B=unseen\nFROM x\nARG A\nARG C=default\nRUN echo "$A $B $C"\nRUN ["echo", "$A"]'
    plan = read(text, build_args={"C": "it's $(given)"})
    assert [output_of(step) for step in plan.steps] == ["outer  it's $(given)\n", "$A\n"]


def test_the_image_s_variables_are_left_to_the_server(read):
    plan = read("""FROM x\nARG A=1\nENV P="$PATH"x:$A Q='$PATH' R=\\$A S=${NONE:-$A}\nENV A 2 3\nWORKDIR /$A/$P""")
    env = {"PATH": "/bin", "P": "p"}
    expanded = [variables.expand(arg, env.get) for step in plan.steps for arg in step.args]
    assert expanded == ["P", "/binx:1", "Q", "$PATH", "R", "$A", "S", "1", "A", "2 3", "/2 3/p"]


@QUICK
@given(st.text("ab$\\{}'\" :-"))
def test_a_build_argument_reaches_the_server_as_text(value):
    word = words.expand('"$A"', {"A": words.literal(value)}, "\\")
    assert variables.expand(words.for_server(word), {"a": "wrong", "b": "wrong"}.get) == value


def test_here_documents(read):
    plan = read(
        "FROM x\nARG A=1\nCOPY <<-one <<'two' /etc/\n\t$A \\$A \"\\n\"\n\tone\n$A\ntwo\n"
        "RUN cat <<END | tr a b\naa\nEND\n"
    )
    assert [step.upload[0].content for step in plan.steps[:2]] == [b'1 $A "\\n"\n', b"$A\n"]
    assert output_of(plan.steps[2]) == "bb\n"


def test_dockerignore_and_patterns_choose_the_files(read, tmp_path):
    for name in ("a.py", "b.py", ".env", "src/c.py", "src/c.pyc", "logs/old", "logs/keep"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "link").symlink_to("/etc/passwd")
    (tmp_path / ".dockerignore").write_bytes(
        codecs.BOM_UTF8 + b".*\r\nDockerfile\r\n**/*.pyc\r\nlogs\r\n!logs/keep\r\n"
    )
    plan = read("FROM x\nCOPY . /app\nCOPY *.py src /app/")
    assert [sorted(member.header.name for member in step.upload) for step in plan.steps] == [
        ["a.py", "b.py", "link", "logs/keep", "src", "src/c.py"],
        ["a.py", "b.py", "c.py"],
    ]
    for source, cause in ((".env", "leaves it out"), ("link", "outside the context")):
        with pytest.raises(CommandError, match=f"line 2: .*{cause}"):
            read(f"FROM x\nCOPY {source} /")


def test_only_the_stages_that_the_target_needs_are_built(read):
    text = "FROM a AS One\nFROM b AS unused\nFROM one AS two\nCOPY --from=0 /x /x\nCOPY --from=c /y /y\nFROM d"
    assert read(text).needs() == []
    assert [stage.base for stage in read(text, target="TWO").needs()] == ["a", "a", "c"]
    assert read(text, target="one", image="other").base == "other"


def test_what_has_no_effect_is_said(read):
    remarks = []
    plan = read('FROM x\nEXPOSE 80\nENTRYPOINT ["a"]\nCMD b\nHEALTHCHECK CMD ["c"]', remark=remarks.append)
    assert (plan.start_command, plan.ready_command) == ("a /bin/sh -c b", "c")
    assert ["line 2: EXPOSE has no effect" in remark for remark in remarks] == [True]


@pytest.mark.parametrize(
    "line, cause",
    [
        ("RUN --mount=type=cache,target=/x true", "--mount is not supported"),
        ("ADD https://example.invalid/a /a", "from a URL"),
        ("ONBUILD RUN true", "ONBUILD is not supported"),
        ("COPY --parents a /a", "--parents is not supported"),
        ("COPY --chmod=u+x Dockerfile /a", "octal"),
        ("COPY ../secret /a", "outside the context"),
        ("COPY missing /a", "not in the context"),
        ("COPY $FROM_THE_IMAGE /a", "not known before the build"),
        ("COPY Dockerfile Dockerfile /a", "must end in /"),
        ("COPY --from=3 a /a", "earlier stage"),
        ("FROM --platform=linux/arm64 x", "linux/arm64 is not supported"),
        ("FROM x y", "AS and a name"),
        ("ENV A=${PATH#/usr}", "only :- and :+"),
        ('ENV A="open', "double-quote"),
        ("RUN <<END", "unterminated"),
        ("RUN", "needs an argument"),
        ("FETCH x", "unknown instruction"),
    ],
)
def test_what_is_not_supported_is_refused_with_its_line(read, line, cause):
    with pytest.raises(CommandError) as refused:
        read(f"FROM x\nRUN a \\\n  b\n{line}\n")
    assert "Dockerfile, line 4: " in str(refused.value)
    assert cause in str(refused.value)


def test_variables_that_double_are_refused_before_they_fill_memory(read):
    with pytest.raises(CommandError, match="longer than"):
        read("FROM x\nARG A=aaaa\n" + "ARG A=$A$A\n" * 60)


PIECES = "FROM RUN COPY ADD ENV ARG CMD USER SHELL HEALTHCHECK --from= --chown= a . * [ ] \" ' \\ $ ${ } :- = <<a # /"


@QUICK
@given(st.lists(st.sampled_from([*PIECES.split(), " ", " ", "\n", "\n"]), max_size=20))
def test_any_text_is_read_or_refused_in_words(read, pieces):
    with suppress(CommandError):
        assert read("FROM x\n" + "".join(f"{each} " if each.isupper() else each for each in pieces)).base


def test_a_list_of_images_as_people_save_it(tmp_path):
    path = tmp_path / "images.txt"
    path.write_bytes("# tasks\r\nPython:3.12\r\n\r\nhost:5000/a/b@sha256:00, mine # note\r\n".encode("utf-8-sig"))
    assert [each.reference for each in images.read_list(path)] == ["python:3.12", "mine"]
    with pytest.raises(CommandError, match="both be called b"):
        images.deduplicated([images.wanted("one/b", None), images.wanted("two/b", None)])
    path.write_text("a\nb c d")
    with pytest.raises(CommandError, match="line 2"):
        images.read_list(path)


@pytest.mark.parametrize(
    "text",
    [
        "image,name\nacme/a:1,one\nb,\n",
        '"Template name";"Docker Image";Notes\n"one";"acme/a:1";"Slow; big"\n;b;\n;;\n',
        "IMAGE      NAME\nacme/a:1   one\nb\n",
        "image\t\tname\nacme/a:1\tone\nb\n",
        ",image,name\n0,acme/a:1,one\n1,b,\n",
        "instance_id\timage_name\none\tacme/a:1\n\tb\n",
    ],
)
def test_a_header_says_which_column_holds_the_images(tmp_path, text):
    path = tmp_path / "images.csv"
    path.write_text(text)
    assert [(each.image, each.reference) for each in images.read_list(path)] == [("acme/a:1", "one"), ("b", "b")]
    path.write_text(f"Tasks\n{text}")
    with pytest.raises(CommandError, match="line 2: this header is not the first line"):
        images.read_list(path)
