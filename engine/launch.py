"""Starts a driver: `python -m rlctl.engine.launch FOLDER ATTEMPT LOCK_DESCRIPTOR`.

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

from rlctl.run.folder import RunFolder
from rlctl.system.environment import Environment, python
from rlctl.system.files import is_disk_full, sync
from rlctl.system.paths import PACKAGE, engine_sources
from rlctl.system.processes import DISK_FULL, LOCK_DESCRIPTOR
from rlctl.system.warm.proxy import run_warm


def _digest(package: Path) -> str:
    digest = hashlib.sha256()
    for name in engine_sources(package):
        digest.update(bytes(name) + hashlib.sha256((package / name).read_bytes()).digest())
    return digest.hexdigest()[:12]


def _copy_bytecode(source: Path, copy: Path) -> None:
    """Spare each run over a second of compiling. The bytecode is valid for one modification time only."""
    compileall.compile_file(source, quiet=2)
    compiled, target = (Path(importlib.util.cache_from_source(str(path))) for path in (source, copy))
    if compiled.exists() and not (target.exists() and target.read_bytes() == compiled.read_bytes()):
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(compiled, target)
        times = source.stat()
        os.utime(copy, ns=(times.st_atime_ns, times.st_mtime_ns))


def freeze(library: Path) -> Path:
    """Copy this version of rlctl, and return the folder to import it from. A copy that is incomplete, or
    was made during an upgrade, is made again."""
    while True:
        digest = _digest(PACKAGE)
        copy = library / digest / "rlctl"
        if _digest(copy) != digest:
            shutil.rmtree(copy.parent, ignore_errors=True)
            for name in engine_sources(PACKAGE):
                (copy / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(PACKAGE / name, copy / name)
            sync(copy.parent)
        for name in engine_sources(copy):
            _copy_bytecode(PACKAGE / name, copy / name)
        if _digest(copy) == _digest(PACKAGE) == digest:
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
    driver = "rlctl.engine.driver.main", root, attempt
    run_warm(Environment.read(folder.environment), ["-m", *driver], variables, [LOCK_DESCRIPTOR])
    os.execve(sys.executable, python(*driver), variables)


if __name__ == "__main__":
    main()
