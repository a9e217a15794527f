#!/usr/bin/env bash
# Makes a machine that has Rust ready to build and run Motley. Prints nothing if it is ready.
set -euo pipefail
# shellcheck source=scripts/apt.sh
source "$(dirname "${BASH_SOURCE[0]}")/apt.sh"

# With its headers, which the bare compiler package leaves out.
has_c_compiler() {
    echo '#include <stdlib.h>' | cc -E - >/dev/null 2>&1
}

has_vulkan_loader() {
    local libraries
    libraries=$(PATH="$PATH:/sbin:/usr/sbin" ldconfig -p 2>/dev/null || true)
    [[ $libraries == *libvulkan.so.1* ]] || in_folders libvulkan.so.1 \
        "${LD_LIBRARY_PATH:-}:/usr/local/lib:/usr/lib"
}

# Looks where the loader looks.
has_vulkan_driver() {
    [[ -n ${VK_DRIVER_FILES:-}${VK_ICD_FILENAMES:-}${VK_ADD_DRIVER_FILES:-} ]] && return
    local folders="${XDG_CONFIG_HOME:-${HOME:-}/.config}:${XDG_CONFIG_DIRS:-/etc/xdg}:/etc"
    folders+=":${XDG_DATA_HOME:-${HOME:-}/.local/share}"
    folders+=":${XDG_DATA_DIRS:-/usr/local/share:/usr/share}"
    in_folders 'vulkan/icd.d/*.json' "$folders"
}

# Whether a pattern matches a file in any of the folders, which colons separate.
in_folders() {
    local folder folders
    IFS=: read -ra folders <<<"$2"
    for folder in "${folders[@]}"; do
        compgen -G "$folder/$1" >/dev/null && return
    done
    return 1
}

if ! command -v cargo >/dev/null; then
    echo "Motley needs Rust, and cargo is not on the PATH. See https://rustup.rs" >&2
    exit 1
fi

# macOS has Metal and Windows has DX12, and on both Rust's own set-up brings a C compiler.
case $(uname -s) in Darwin | MINGW* | MSYS* | CYGWIN*) exit 0 ;; esac

packages=()
need() {
    echo "Motley needs $1, which this machine lacks." >&2
    shift
    packages+=("$@")
}
has_c_compiler || need "a C compiler" gcc libc6-dev
has_vulkan_loader || need "the Vulkan loader" libvulkan1
has_vulkan_driver || need "a Vulkan driver (your GPU's, or Mesa's lavapipe)" mesa-vulkan-drivers
((${#packages[@]} > 0)) || exit 0

if ! is_debian_like; then
    cat >&2 <<'EOF'
Install what is missing, and run this again. For example:
  Fedora    dnf install gcc vulkan-loader mesa-vulkan-drivers
  Arch      pacman -S gcc vulkan-icd-loader vulkan-swrast
  openSUSE  zypper install gcc libvulkan1 libvulkan_lvp
  Alpine    apk add build-base vulkan-loader mesa-vulkan-swrast
EOF
    exit 1
fi
apt_install "${packages[@]}"
