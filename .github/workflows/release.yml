# Builds the wheels and the source distribution, tries each, and keeps them as this run's artifacts.
# It uploads nothing to PyPI.
name: Release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

defaults:
  run:
    shell: bash

env:
  RUST_VERSION: "1.95"

jobs:
  prepare:
    runs-on: ubuntu-latest
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v4
      - run: rustup toolchain install "$RUST_VERSION" --profile minimal && rustup default "$RUST_VERSION"
      - name: Check that the tag is the crate's version
        if: github.ref_type == 'tag'
        run: test "$GITHUB_REF_NAME" = "v$(cargo pkgid --package motley-train | sed 's/.*[#@]//')"
      # A wheel holds the code of every dependency, so it must carry their notices.
      - name: Collect the dependencies' licences
        run: scripts/third_party_licences.py >LICENSE-THIRD-PARTY
      - uses: actions/upload-artifact@v4
        with:
          name: licences
          path: LICENSE-THIRD-PARTY
          if-no-files-found: error

  wheel:
    name: ${{ matrix.target }}
    needs: prepare
    runs-on: ${{ matrix.os }}
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix:
        # Each is built on its own architecture, so that it can be tried there.
        include:
          - { os: ubuntu-24.04, target: x86_64-unknown-linux-gnu }
          - { os: ubuntu-24.04-arm, target: aarch64-unknown-linux-gnu }
          - { os: macos-15, target: aarch64-apple-darwin }
          - { os: windows-2025, target: x86_64-pc-windows-msvc }
    env:
      # Or motley.exe would need the Visual C++ runtime, which not every Windows has.
      CARGO_TARGET_X86_64_PC_WINDOWS_MSVC_RUSTFLAGS: -C target-feature=+crt-static
    steps:
      - uses: actions/checkout@v4
      - uses: actions/download-artifact@v4
        with:
          name: licences
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - uses: PyO3/maturin-action@v1
        with:
          rust-toolchain: ${{ env.RUST_VERSION }}
          target: ${{ matrix.target }}
          # On Linux this builds in a container with glibc 2.28, as in RHEL 8.
          manylinux: "2_28"
          args: --release --out dist
      # For lavapipe. macOS has a virtual Metal device, and Windows has WARP.
      - if: runner.os == 'Linux'
        run: scripts/setup.sh
      - run: PYTHON=python scripts/try_wheel.sh dist
      - uses: actions/upload-artifact@v4
        with:
          name: wheel-${{ matrix.target }}
          path: dist/*.whl
          if-no-files-found: error

  sdist:
    runs-on: ubuntu-latest
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - run: rustup toolchain install "$RUST_VERSION" --profile minimal && rustup default "$RUST_VERSION"
      - run: pipx run maturin sdist --out dist
      - name: Build a wheel from it, as pip does where none fits
        run: python3 -m pip wheel --wheel-dir from-sdist dist/*.tar.gz
      - run: scripts/setup.sh && scripts/try_wheel.sh from-sdist
      - uses: actions/upload-artifact@v4
        with:
          name: sdist
          path: dist/*.tar.gz
          if-no-files-found: error
