# shellcheck shell=bash
# Sourced by scripts that need system packages.

# Whether packages come from apt, under Debian's names.
is_debian_like() {
    command -v apt-get >/dev/null && grep -Eqs '^ID(_LIKE)?=.*(debian|ubuntu)' /etc/os-release
}

# Says what it is about to install, and installs it.
apt_install() {
    local as_root=()
    if ((EUID != 0)); then
        if ! command -v sudo >/dev/null; then
            echo "Packages are missing, and so is sudo. As root, run:" >&2
            echo "  apt-get update && apt-get install $*" >&2
            return 1
        fi
        as_root=(sudo)
    fi
    echo "Installing with ${as_root[*]:+sudo }apt-get: $*" >&2
    # One broken source fails the update, though the others may have all that is needed.
    "${as_root[@]}" apt-get -qq update >&2 || echo "apt-get update failed; going on" >&2
    # A machine that has just booted may still be running its own upgrades.
    "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive \
        apt-get -qq -o DPkg::Lock::Timeout=300 install --no-install-recommends "$@" >&2
}
