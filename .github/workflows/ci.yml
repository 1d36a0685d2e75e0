name: CI
on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  check:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        include:
          - { python: "3.11", command: bash .ci/run }
          - { python: "3.12", command: bash .ci/run }
          - { python: "3.10", command: make oldest }
          - { python: "3.13", command: make quick TORCH=torch }  # The newest torch, since nothing pins it.
          - { python: "3.12", command: make sanitize }
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: sudo apt-get update && sudo apt-get install -y g++-aarch64-linux-gnu qemu-user clang libclang-rt-dev
      - run: ${{ matrix.command }}
