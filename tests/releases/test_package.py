"""The wheel, used from outside the checkout."""

import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[2]
FOLDERS = ("rlctl", "daemon", "engine", "tui", "recipes")


def test_a_wheel_has_every_file_of_the_package_and_works_on_its_own(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    for name in FOLDERS:
        shutil.copytree(
            ROOT / name, source / name, symlinks=True, ignore=shutil.ignore_patterns("__pycache__")
        )
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    wanted = {
        str(Path("rlctl", "" if name == "rlctl" else name, path.relative_to(source / name)))
        for name in FOLDERS
        for folder, _, files in os.walk(source / name)
        for path in (Path(folder, file) for file in files)
    }
    build = "import sys, setuptools.build_meta as backend; backend.build_wheel(sys.argv[1])"
    subprocess.run([sys.executable, "-c", build, tmp_path], cwd=source, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        names = set(wheel.namelist())
        wheel.extractall(site)
    assert {name for name in names if ".dist-info/" not in name} == wanted
    assert any(name.endswith(".dist-info/licenses/LICENSE") for name in names)

    code = "import rlctl.cli.app as app, sys; print(app.__file__, file=sys.stderr); app.main()"
    listed = subprocess.run(
        [sys.executable, "-P", "-c", code, "recipes", "--json"],
        env=os.environ | {"PYTHONPATH": str(site)},
        check=True,
        capture_output=True,
        text=True,
    )
    assert listed.stderr.startswith(str(site))
    assert "quickstart" in [recipe["name"] for recipe in json.loads(listed.stdout)]
