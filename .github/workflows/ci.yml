name: CI

on:
  push:
    branches: [main]
    tags: ["v*"]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  tests:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
          # Also keeps the wheel of llama-cpp-python, which takes minutes to compile.
          cache: pip
          cache-dependency-path: |
            pyproject.toml
            tools/test.sh
      - name: Install torch without CUDA
        run: |
          python -m venv .venv
          .venv/bin/pip install "$(grep -o 'torch==[0-9.]*' tools/test.sh)" --index-url https://download.pytorch.org/whl/cpu
      - run: bash tools/test.sh
        env:
          VLMCONV_THOROUGH: "1"
          # The cached wheel may run on another CPU than the one that built it.
          CMAKE_ARGS: -DGGML_NATIVE=OFF

  wheels:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, ubuntu-24.04-arm, macos-latest, macos-15-intel, windows-latest]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.13"
      - run: python -m pip install "cibuildwheel==4.4.*"
      - run: python -m cibuildwheel --output-dir dist
      - uses: actions/upload-artifact@v4
        with:
          name: wheels-${{ matrix.os }}
          path: dist/*.whl
          if-no-files-found: error
