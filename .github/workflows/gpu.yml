name: GPU

on:
  push:
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  # Built here, so that GPUs do not sit idle while rustc works.
  pack-nvidia:
    runs-on: ubuntu-22.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - run: rustup toolchain install 1.95 --profile minimal && rustup override set 1.95
      - run: scripts/pack
      - uses: actions/upload-artifact@v4
        with: { name: nvidia, path: target/iris-pack.tar.xz, compression-level: 0, retention-days: 3 }

  # Built on the runner, because it links to the runner's own ROCm.
  pack-amd:
    runs-on: [self-hosted, linux, x64, amd]
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - run: scripts/pack --features hip
      - uses: actions/upload-artifact@v4
        with: { name: amd, path: target/iris-pack.tar.xz, compression-level: 0, retention-days: 3 }

  nvidia:
    needs: pack-nvidia
    runs-on: [self-hosted, linux, x64, nvidia]
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        ranks: [1, 2, 4, 8]
    steps:
      - uses: actions/download-artifact@v4
        with: { name: nvidia }
      - run: rm -rf iris-pack && tar -xf iris-pack.tar.xz
      - run: iris-pack/run cuda -n ${{ matrix.ranks }}

  amd:
    needs: pack-amd
    runs-on: [self-hosted, linux, x64, amd]
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        ranks: [1, 2, 4, 8]
    steps:
      - uses: actions/download-artifact@v4
        with: { name: amd }
      - run: rm -rf iris-pack && tar -xf iris-pack.tar.xz
      - run: iris-pack/run hip -n ${{ matrix.ranks }}
