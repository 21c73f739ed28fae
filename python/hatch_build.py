"""Puts the shared library and the program into the wheel. pyproject.toml names this file, and pip runs it."""

import os
import platform
import runpy
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

ROOT = Path(__file__).resolve().parent.parent
PACKAGE = ROOT / "python" / "ponder"
SYSTEM = runpy.run_path(str(PACKAGE / "_system.py"))  # the package itself cannot be imported yet
HEADERS = {"cjson/cJSON.h": "cJSON", "pcre2.h": "PCRE2", "utf8proc.h": "utf8proc"}


def find_missing() -> list[str]:
    if not shutil.which("make"):
        return ["make", "a C compiler", *HEADERS.values()]
    headers = subprocess.run(["make", "-s", "missing-headers"], cwd=ROOT, check=True, stdout=subprocess.PIPE, text=True)
    if "stdio.h" in headers.stdout.split():
        return ["a C compiler", *HEADERS.values()]
    return [name for header, name in HEADERS.items() if header in headers.stdout.split()]


def build(folder: Path) -> tuple[Path, Path]:
    """They are built in a copy of the sources, so that nothing of a build for this machine alone gets into a wheel."""
    for name in ("api", "lib", "load"):
        shutil.copytree(ROOT / name, folder / name)
    for path in (ROOT / "Makefile", *ROOT.glob("*.[ch]"), *ROOT.glob("*.cu")):
        shutil.copy(path, folder)

    # With ARCH, make would build for one kind of CPU. Conda and others set it for purposes of their own.
    environment = {name: value for name, value in os.environ.items() if name != "ARCH"}
    environment["CFLAGS"] = "-O3 " + os.environ.get("CFLAGS", "")
    library = f"build/{SYSTEM['LIBRARY']}"
    command = ["make", "-s", f"-j{os.cpu_count() or 1}", library, "ponder"]
    subprocess.run(command, cwd=folder, env=environment, check=True)
    return folder / library, folder / "ponder"


class LibraryHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if missing := find_missing():
            raise SystemExit(SYSTEM["advice"](missing))
        self.scratch = tempfile.TemporaryDirectory()
        library, program = build(Path(self.scratch.name))
        build_data["shared_scripts"][str(program)] = program.name  # pip puts these beside `python`

        if version == "editable":
            (PACKAGE / library.name).unlink(missing_ok=True)  # a running program may have the old one mapped
            shutil.copy(library, PACKAGE)
        else:
            build_data["force_include"][str(library)] = f"ponder/{library.name}"

        # ctypes ties the wheel to no version of Python, but the library ties it to this kind of system.
        build_data["pure_python"] = False
        build_data["tag"] = "py3-none-" + platform_tag()

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self.scratch.cleanup()


def platform_tag() -> str:
    if sys.platform == "darwin":  # Python may be built for both kinds of Mac, but the library is for this one
        return f"macosx_{platform.mac_ver()[0].split('.')[0]}_0_{platform.machine()}"
    return sysconfig.get_platform().replace("-", "_").replace(".", "_")
