# Builds every wheel on Linux, and tests each on its own system.
name: wheels

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

jobs:
  build:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: mamba-org/setup-micromamba@v2
        with:
          environment-name: llama
          create-args: --channel conda-forge llama.cpp=9222=cpu*
      - run: make wheels build/reference PYTHON=/usr/bin/python3
        shell: bash -el {0}
      - uses: actions/upload-artifact@v4
        with:
          name: wheels
          path: dist
      - uses: actions/upload-artifact@v4
        with:
          name: reference
          path: |
            build/reference/*.json
            build/reference/*Q4_K_M.gguf

  test:
    needs: build
    strategy:
      fail-fast: false
      matrix:
        system: [ubuntu-24.04, ubuntu-24.04-arm, windows-2025, macos-15]
        python: ["3.11", "3.13"]
    runs-on: ${{ matrix.system }}
    timeout-minutes: 45
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - uses: actions/download-artifact@v4
      - run: pip install --no-index --no-deps --find-links wheels --only-binary draftline draftline
      - run: pip install 'draftline[systems]'
      - if: runner.arch == 'X64'
        run: echo DRAFTLINE_REFERENCE=reference >> "$GITHUB_ENV"
      - run: pytest @tests/systems/arguments.txt

  source:
    strategy:
      fail-fast: false
      matrix:
        include:
          - { system: windows-2025, command: '.\make test' }
          - { system: macos-15, command: "make install" }
    runs-on: ${{ matrix.system }}
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: ${{ matrix.command }}
