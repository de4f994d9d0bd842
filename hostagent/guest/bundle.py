"""The bytecode of all the modules that the daemon imports as it starts, in one file beside this one.

An ordinary import makes about fifteen system calls, which on gVisor take longer than running the module does.
"""

import marshal
import os
import sys
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import spec_from_file_location
from types import CodeType

_FILE = f"{os.path.dirname(__file__)}/modules.marshal"
_PYC_HEADER_BYTES = 16
# The standard library loads these if it can. The daemon never uses them, and they would add megabytes to a snapshot.
_UNWANTED = ("ssl", "bz2", "lzma")

_code: dict[str, CodeType] = {}


class _Importer(SourceFileLoader):
    @classmethod
    def find_spec(cls, name: str, *_: object) -> ModuleSpec | None:
        if name not in _code:
            return None
        path = _code[name].co_filename
        return spec_from_file_location(name, path, loader=cls(name, path))

    def get_code(self, fullname: str) -> CodeType | None:
        return _code.pop(fullname, None) or super().get_code(fullname)


def _block_unwanted() -> None:
    sys.modules.update(dict.fromkeys(_UNWANTED))  # type: ignore[arg-type]


def use() -> None:
    """Until `drop`, imports take what the bundle has from there."""
    _block_unwanted()
    with open(_FILE, "rb") as file:
        _code.update(marshal.loads(file.read()))
    sys.meta_path.insert(0, _Importer)


def drop() -> None:
    sys.meta_path.remove(_Importer)
    _code.clear()


def write() -> None:
    """Run by the guest's own interpreter while the tools layer is built, once all its modules are compiled."""
    _block_unwanted()
    from . import daemon  # noqa: F401

    code = {}
    for _, module in sorted(sys.modules.items()):
        if (spec := getattr(module, "__spec__", None)) and spec.cached:
            # This file has the path that guests see. The loader would replace that with the path here.
            with open(spec.cached, "rb") as compiled:
                code[spec.name] = marshal.loads(compiled.read()[_PYC_HEADER_BYTES:])
    with open(_FILE, "wb") as file:
        marshal.dump(code, file)
