import textwrap

import pytest

from aenv.building import compose


class Project:
    """A folder for a Compose file, inside one that holds a secret."""

    def __init__(self, folder):
        self.folder, self.remarks = folder, []
        self.write({"../secret": "KEY=hunter2\n"})

    def write(self, files):
        for name, content in files.items():
            (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
            (self.folder / name).write_bytes(
                content if isinstance(content, bytes) else textwrap.dedent(content).encode()
            )

    def plan(self, content, **options):
        self.write({"compose.yaml": content})
        return compose.read(self.folder / "compose.yaml", **{"variables": {}, "remark": self.remarks.append} | options)

    def services(self, content, **options):
        return {each.name: each for each in self.plan(content, **options).base.services}

    def main(self, keys, **options):
        """The settings of a lone service with these keys, which start on line 4."""
        content = "services:\n  main:\n    image: x\n" + textwrap.indent(textwrap.dedent(keys), "    ")
        return self.services(content, **options)["main"].settings


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path / "My App")
