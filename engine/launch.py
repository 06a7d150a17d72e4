"""How a driver starts: `python -m rlctl.engine.launch FOLDER ATTEMPT LOCK_DESCRIPTOR`.

An attempt imports modules and starts reward processes for days, during which rlctl may be upgraded. So it
runs from a copy of rlctl in the run's folder, as do its workers on every node.
"""

import hashlib
import os
import shutil
import sys
from pathlib import Path

from rlctl.environment import python
from rlctl.paths import RunFolder, is_disk_full, sync
from rlctl.processes import DISK_FULL

_PACKAGE = Path(__file__).parents[1]


def _sources(package: Path) -> list[Path]:
    found = [*package.glob("*.py"), *(package / "engine").rglob("*.py")]
    return sorted(path.relative_to(package) for path in found)


def _digest(package: Path) -> str:
    digest = hashlib.sha256()
    for name in _sources(package):
        digest.update(bytes(name) + hashlib.sha256((package / name).read_bytes()).digest())
    return digest.hexdigest()[:12]


def freeze(library: Path) -> Path:
    """The folder to import this version from. A copy that is not whole, or met an upgrade, is made again."""
    while _digest((target := library / (digest := _digest(_PACKAGE))) / "rlctl") != digest:
        shutil.rmtree(target, ignore_errors=True)
        for name in _sources(_PACKAGE):
            (target / "rlctl" / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(_PACKAGE / name, target / "rlctl" / name)
        sync(target)
    return target


def main() -> None:
    try:
        frozen = freeze(RunFolder(Path(sys.argv[1])).library)
    except OSError as error:
        if is_disk_full(error):
            sys.exit(DISK_FULL)
        raise
    path = os.pathsep.join(filter(None, [str(frozen), os.environ.get("PYTHONPATH")]))
    os.execve(sys.executable, python("rlctl.engine.driver", *sys.argv[1:]), os.environ | {"PYTHONPATH": path})


if __name__ == "__main__":
    main()
