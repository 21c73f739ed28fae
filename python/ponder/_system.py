"""What ponder needs of the system, and the command that installs it. The build reads this file too."""

import os
import shutil
import sys

LIBRARY = "libponder.dylib" if sys.platform == "darwin" else "libponder.so"

# Each package manager, and its names for each need in that order. They are those of scripts/setup.sh.
MANAGERS = ["apt-get install", "dnf install", "pacman -S", "apk add", "zypper install", "brew install"]
PACKAGES = {
    "make": ["make"] * len(MANAGERS),
    "a C compiler": ["gcc libc6-dev", "gcc", "gcc", "gcc musl-dev", "gcc", "gcc"],
    "cJSON": ["libcjson-dev", "cjson-devel", "cjson", "cjson-dev", "cJSON-devel", "cjson"],
    "PCRE2": ["libpcre2-dev", "pcre2-devel", "pcre2", "pcre2-dev", "pcre2-devel", "pcre2"],
    "utf8proc": ["libutf8proc-dev", "utf8proc-devel", "libutf8proc", "utf8proc-dev", "utf8proc-devel", "utf8proc"],
}
LIBRARIES = ["cJSON", "PCRE2", "utf8proc"]


def advice(needs: list[str]) -> str:
    """How to get these keys of PACKAGES."""
    for column, command in enumerate(MANAGERS):
        program = command.split()[0]
        if shutil.which(program):
            sudo = "" if program == "brew" or os.geteuid() == 0 else "sudo "
            packages = " ".join(PACKAGES[need][column] for need in needs)
            return f"ponder needs {', '.join(needs)}. Run: {sudo}{command} {packages}"
    return f"ponder needs {', '.join(needs)}. Use this system's package manager"
