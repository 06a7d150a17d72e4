"""How a driver starts: `python -m rlctl.engine.launch FOLDER ATTEMPT LOCK_DESCRIPTOR`.

An attempt imports modules and starts reward processes for days, during which rlctl may be upgraded. So it
runs from a copy of rlctl in the run's folder, as do its workers on every node.
"""

import compileall
import hashlib
import importlib.util
import os
import shutil
import sys
from pathlib import Path

from rlctl.environment import Environment, python
from rlctl.paths import RunFolder, is_disk_full, sync
from rlctl.processes import DISK_FULL, LOCK_DESCRIPTOR
from rlctl.warm.proxy import run_warm

_PACKAGE = Path(__file__).parents[1]


def _sources(package: Path) -> list[Path]:
    found = [*package.glob("*.py"), *(package / "warm").glob("*.py"), *(package / "engine").rglob("*.py")]
    return sorted(path.relative_to(package) for path in found)


def _digest(package: Path) -> str:
    digest = hashlib.sha256()
    for name in _sources(package):
        digest.update(bytes(name) + hashlib.sha256((package / name).read_bytes()).digest())
    return digest.hexdigest()[:12]


def _copy_bytecode(source: Path, copy: Path) -> None:
    """Compiling the copy would take each run over a second. Bytecode is valid for one modification time."""
    compileall.compile_file(source, quiet=2)
    compiled, wanted = (Path(importlib.util.cache_from_source(str(path))) for path in (source, copy))
    if compiled.exists() and not (wanted.exists() and wanted.read_bytes() == compiled.read_bytes()):
        wanted.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(compiled, wanted)
        times = source.stat()
        os.utime(copy, ns=(times.st_atime_ns, times.st_mtime_ns))


def freeze(library: Path) -> Path:
    """The folder to import this version from. A copy that is not whole, or met an upgrade, is made again."""
    while True:
        digest = _digest(_PACKAGE)
        copy = library / digest / "rlctl"
        if _digest(copy) != digest:
            shutil.rmtree(copy.parent, ignore_errors=True)
            for name in _sources(_PACKAGE):
                (copy / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(_PACKAGE / name, copy / name)
            sync(copy.parent)
        for name in _sources(copy):
            _copy_bytecode(_PACKAGE / name, copy / name)
        if _digest(copy) == _digest(_PACKAGE) == digest:
            return copy.parent
        shutil.rmtree(copy.parent, ignore_errors=True)


def main() -> None:
    root, attempt, lock = sys.argv[1:]
    folder = RunFolder(Path(root))
    try:
        frozen = freeze(folder.library)
    except OSError as error:
        if is_disk_full(error):
            sys.exit(DISK_FULL)
        raise
    path = os.pathsep.join(filter(None, [str(frozen), os.environ.get("PYTHONPATH")]))
    variables = os.environ | {"PYTHONPATH": path, LOCK_DESCRIPTOR: lock}
    driver = "rlctl.engine.driver", root, attempt
    run_warm(Environment.read(folder.environment), ["-m", *driver], variables, [LOCK_DESCRIPTOR])
    os.execve(sys.executable, python(*driver), variables)


if __name__ == "__main__":
    main()
