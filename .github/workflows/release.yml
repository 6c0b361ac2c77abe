# A tag such as v1.2.3 builds binaries and wheels, and drafts a release that holds them.
# Started by hand, it only builds them. See "Releasing" in CONTRIBUTING.md.
name: Release

on:
  push:
    tags: ["v[0-9]+.*"]
  workflow_dispatch:

permissions:
  contents: read

defaults:
  run:
    shell: bash

jobs:
  source:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - name: The tag is the version
        if: github.ref_type == 'tag'
        run: |
          version=$(cargo pkgid -p foveate-cli)
          test "$GITHUB_REF_NAME" = "v${version##*[#@]}"
      - uses: PyO3/maturin-action@v1
        with:
          command: sdist
          args: --out dist
      - uses: actions/upload-artifact@v7
        with:
          name: source
          path: dist
          if-no-files-found: error

  build:
    needs: source
    strategy:
      fail-fast: false
      matrix:
        include:
          - { runner: ubuntu-24.04, target: x86_64-unknown-linux-gnu }
          - { runner: ubuntu-24.04-arm, target: aarch64-unknown-linux-gnu }
          - { runner: macos-26, target: aarch64-apple-darwin }
          - { runner: macos-26-intel, target: x86_64-apple-darwin }
          - { runner: windows-2025, target: x86_64-pc-windows-msvc }
    runs-on: ${{ matrix.runner }}
    env:
      TARGET: ${{ matrix.target }}
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - uses: actions/setup-python@v7
        with:
          python-version: "3.14"
      - name: Binary
        run: |
          rustup toolchain install stable --profile minimal --no-self-update
          cargo=(cargo +stable)
          if [ "$RUNNER_OS" = Linux ]; then
            # A binary needs the glibc that it was built against, or a later one. This image has the wheel's, 2.28.
            sysroot=$(rustc +stable --print sysroot)
            cargo=(docker run --rm --user "$(id -u):$(id -g)" --workdir "$PWD"
              --volume "$PWD:$PWD" --volume "$RUNNER_TEMP:$RUNNER_TEMP" --volume "$sysroot:$sysroot:ro"
              --env "CARGO_HOME=$RUNNER_TEMP/cargo" --env "RUSTC=$sysroot/bin/rustc"
              "quay.io/pypa/manylinux_2_28_$(uname -m)" "$sysroot/bin/cargo")
          fi
          "${cargo[@]}" build --release --locked -p foveate-cli --target-dir "$RUNNER_TEMP/binary"
          scripts/archive.sh "$RUNNER_TEMP/binary/release/foveate" "$TARGET" dist
      - name: Wheel
        uses: PyO3/maturin-action@v1
        with:
          target: ${{ matrix.target }}
          manylinux: "2_28"
          args: --release --out wheels
      - name: Both work
        run: |
          "$RUNNER_TEMP/binary/release/foveate" doctor
          "$RUNNER_TEMP/binary/release/foveate" detect samples --json
          python -m pip install wheels/*.whl
          python -c "import foveate; assert 'cat' in foveate.Detector().detect('samples/cat.jpg').class_names"
          foveate --version
          test "$(cat wheels/*.whl | wc -c)" -lt 25000000
          cp wheels/*.whl dist
      - name: Both train for an epoch
        working-directory: ${{ runner.temp }}
        run: |
          binary/release/foveate shapes shapes --size 64
          binary/release/foveate train shapes --size 64 --epochs 1 --out binary-run
          binary/release/foveate eval shapes --model binary-run
          python -c "import foveate; foveate.train('shapes', size=64, epochs=1, out='wheel-run')"
          test -s wheel-run/model.safetensors
      - uses: actions/upload-artifact@v7
        with:
          name: ${{ matrix.target }}
          path: dist
          if-no-files-found: error

  draft:
    if: github.ref_type == 'tag'
    needs: build
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v8
        with:
          path: dist
          merge-multiple: true
      - name: Checksums and the draft
        working-directory: dist
        env:
          GH_TOKEN: ${{ github.token }}
          GH_REPO: ${{ github.repository }}
        run: |
          sha256sum foveate-* > SHA256SUMS
          gh release create "$GITHUB_REF_NAME" --draft --verify-tag --generate-notes SHA256SUMS foveate-*
