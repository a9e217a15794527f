# shellcheck shell=bash
# Sourced by scripts that need a newer Vulkan than Debian 12's, which has no cooperative matrices.

# Pinned, so that a new release cannot fail a change that did not cause it.
vulkan_packages=(mesa-lavapipe=26.2 spirv-tools=2026.4 vulkan-validation-layers=1.4.341)
vulkan_prefix=${XDG_CACHE_HOME:-$HOME/.cache}/motley-ci/vulkan

can_install_vulkan() {
    [[ $(uname -s) == Linux ]] && command -v micromamba >/dev/null
}

# Installs those packages from conda-forge under that prefix, unless they are there.
install_vulkan() {
    local stamp=$vulkan_prefix/installed
    [[ -e $stamp && $(<"$stamp") == "${vulkan_packages[*]}" ]] && return
    if ! can_install_vulkan; then
        echo "This needs Linux and micromamba, to install ${vulkan_packages[*]}" >&2
        return 1
    fi
    echo "Installing in $vulkan_prefix: ${vulkan_packages[*]}" >&2
    rm -rf "$vulkan_prefix"
    micromamba create --yes --quiet --prefix "$vulkan_prefix" \
        --override-channels --channel conda-forge "${vulkan_packages[@]}" >&2
    echo "${vulkan_packages[*]}" >"$stamp"
}

# Prints the manifest of the lavapipe that is installed under a prefix, or fails.
lavapipe_in() {
    compgen -G "$1/share/vulkan/icd.d/lvp_icd.json" ||
        compgen -G "$1/share/vulkan/icd.d/lvp_icd.$(uname -m).json"
}

# Runs a command for which the lavapipe under a prefix is the only driver.
on_lavapipe_in() {
    local manifest
    manifest=$(lavapipe_in "$1")
    # Loaders before 1.3.207 know only the second variable. Without the third, Mesa 26 keeps all
    # device memory in a file on disk.
    VK_DRIVER_FILES=$manifest VK_ICD_FILENAMES=$manifest \
        XDG_RUNTIME_DIR=${XDG_RUNTIME_DIR:-/dev/shm} "${@:2}"
}
