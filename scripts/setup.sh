#!/bin/sh
# setup.sh build|test|lint|heavy: see to what that work needs and this machine lacks. Silent if nothing.
# It installs through apt alone, on which it has been tried. For another package manager it prints the command.
#
#   build   a C compiler, cJSON, PCRE2, utf8proc, curl. It offers libedit
#   test    those, the sanitizers, .venv with tests/requirements.txt and, if they can be had, libedit and pkg-config
#   lint    those of test, clang-format, clang-tidy
#   heavy   those of test and, if they can be had, an ARM compiler, qemu, chromium, nginx, zsh, man
set -eu
cd "$(dirname "$0")/.."
say() { echo "setup: $*" >&2; }
die() { say "$@" && exit 1; }
has() { command -v "$1" > /dev/null; }

goal=${1:-}
case $goal in build | test | lint | heavy) ;; *) die "usage: scripts/setup.sh build|test|lint|heavy" ;; esac
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
trap 'exit 130' HUP INT TERM

# ---- The package manager, and its column in the tables below ----

sudo=
[ "$(id -u)" = 0 ] || sudo="sudo "
if has apt-get; then column=1 install="${sudo}apt-get install"
elif has dnf; then column=2 install="${sudo}dnf install"
elif has pacman; then column=3 install="${sudo}pacman -S --needed"
elif has apk; then column=4 install="${sudo}apk add"
elif has zypper; then column=5 install="${sudo}zypper install"
elif has brew; then column=6 install="brew install"
else column=1 install=
fi
refresh="${sudo}apt-get update" # a fresh system has no package lists
unattended="${sudo}env DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends"

how_to_install() {
    if [ -n "$install" ]; then echo "$install$packages"; else echo "what Debian calls$packages"; fi
}

# ---- What is missing ----

# links HEADER EXPRESSION FLAGS...
links() {
    printf '#define PCRE2_CODE_UNIT_WIDTH 8\n#include <%s>\nint main(void) { return !%s; }\n' "$1" "$2" > "$scratch/probe.c"
    shift 2
    # shellcheck disable=SC2086 # each of these may hold several words
    ${CC:-cc} ${CPPFLAGS:-} "$scratch/probe.c" ${LDFLAGS:-} -o "$scratch/probe" "$@" > /dev/null 2>&1
}

# lack WHAT APT DNF PACMAN APK ZYPPER BREW
lack() {
    missing="${missing:+$missing, }$1"
    shift $column
    case "$packages " in *" $1 "*) ;; *) packages="$packages $1" ;; esac
}

venv_works() { .venv/bin/python -c 'import pip' 2> /dev/null; }

survey_needs() {
    missing='' packages=''
    links stdio.h 'puts("")' || lack "a C compiler" "gcc libc6-dev" gcc gcc "gcc musl-dev" gcc gcc
    links cjson/cJSON.h 'cJSON_Version()' -lcjson || lack cJSON libcjson-dev cjson-devel cjson cjson-dev cJSON-devel cjson
    links pcre2.h 'pcre2_config(0, 0)' -lpcre2-8 || lack PCRE2 libpcre2-dev pcre2-devel pcre2 pcre2-dev pcre2-devel pcre2
    links utf8proc.h 'utf8proc_version()' -lutf8proc ||
        lack utf8proc libutf8proc-dev utf8proc-devel libutf8proc utf8proc-dev utf8proc-devel utf8proc
    has curl || lack curl "curl ca-certificates" curl curl curl curl curl
    [ "$goal" != build ] || return 0
    # A compiler that is yet to be installed may bring its own, so this is asked on the next round.
    [ -n "$missing" ] || links stdio.h 'puts("")' -fsanitize=address,undefined ||
        lack "the sanitizers" libclang-rt-dev "libasan libubsan" compiler-rt compiler-rt gcc llvm
    venv_works || python3 -c 'import ensurepip, venv' 2> /dev/null ||
        lack "Python with venv" python3-venv python3 python python3 python3 python
    [ "$goal" = lint ] || return 0
    has clang-format || lack clang-format clang-format clang-tools-extra clang clang-extra-tools clang-tools clang-format
    has clang-tidy || lack clang-tidy clang-tidy clang-tools-extra clang clang-extra-tools clang-tools llvm
}

survey_extras() {
    missing='' packages=''
    links editline/readline.h 'readline("")' -ledit ||
        lack libedit libedit-dev libedit-devel libedit libedit-dev libedit-devel libedit
    [ "$goal" != build ] || return 0
    has pkg-config || lack pkg-config pkg-config pkgconf-pkg-config pkgconf pkgconf pkg-config pkgconf
}

# Only Debian's names are known for these.
survey_heavy() {
    packages=
    has aarch64-linux-gnu-gcc || packages="$packages gcc-aarch64-linux-gnu"
    (CC=aarch64-linux-gnu-gcc CPPFLAGS='' LDFLAGS='' links stdio.h 'puts("")') ||
        packages="$packages libc6-dev-arm64-cross"
    has qemu-aarch64 || packages="$packages qemu-user"
    has chromium || has chromium-browser || packages="$packages chromium"
    has zsh || packages="$packages zsh"
    has man || packages="$packages man-db"
    has nginx || [ -x /usr/sbin/nginx ] || packages="$packages nginx-light"
}

# ---- What the work cannot do without ----

tried=
while survey_needs && [ -n "$missing" ]; do
    has apt-get || die "missing $missing. Install, with the libraries' headers:
    $(how_to_install)
If they are there already, point CC, CPPFLAGS, LDFLAGS or PATH to them."
    [ "$missing" != "$tried" ] ||
        die "installed$packages, but still cannot use $missing: point CC, CPPFLAGS, LDFLAGS or PATH there"

    say "missing $missing; running: $refresh; $unattended$packages"
    eval "$refresh; $unattended$packages" >&2 || die "could not install $missing. Run this, as root if there is no sudo:
    $refresh; $install$packages"
    tried=$missing
done

# ---- What it can: chat then edits no lines, and a test skips itself ----

install_each() {
    say "running: $refresh; $unattended$packages"
    $refresh >&2 || true
    for package in $packages; do
        if ! $unattended "$package" >&2; then
            say "going on without $package. To add it, run: $install $package"
        elif [ "$package" = nginx-light ]; then
            $sudo env PATH="$PATH:/usr/sbin" update-rc.d nginx disable >&2 || true # or it would start at the next boot
        fi
    done
}

# A build asks for no password for these alone. It takes them only if it has just installed others.
survey_extras
if [ -n "$missing" ]; then
    if has apt-get && { [ "$goal" != build ] || [ -n "$tried" ]; }; then
        install_each
    else
        say "going on without $missing. To edit lines in \`ponder chat\`, and run every test, add: $(how_to_install)"
    fi
fi
[ "$goal" != build ] || exit 0

# ---- Python ----

if ! venv_works; then
    say "making .venv"
    rm -rf .venv
    python3 -m venv .venv || die "could not make .venv. Run: python3 -m venv .venv"
fi
# The copy is made last, so that an interrupted install is taken up again.
if [ "$(cat tests/requirements.txt)" != "$(cat .venv/requirements.txt 2> /dev/null)" ]; then
    pip=".venv/bin/python -m pip install --quiet --disable-pip-version-check -r tests/requirements.txt"
    say "installing tests/requirements.txt into .venv"
    $pip >&2 || die "could not install the tests' Python packages. Run: $pip"
    cp tests/requirements.txt .venv/requirements.txt
fi
[ "$goal" = heavy ] || exit 0

# ---- The heavy tests' tools ----

survey_heavy
[ -n "$packages" ] || exit 0
has apt-get || { say "without apt, some heavy tests are skipped; on Debian they would use:$packages" && exit 0; }

# Debian starts a server as it installs it, unless this script forbids that. One that is there already stands.
policy=/usr/sbin/policy-rc.d
printf '#!/bin/sh\nexit 101\n' > "$scratch/policy"
if $sudo test ! -e $policy && $sudo install -m 755 "$scratch/policy" $policy; then
    trap 'rm -rf "$scratch"; $sudo rm -f $policy' EXIT
fi
install_each
