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
        python: ["3.11", "3.12"]
        versions: [usual, oldest]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: sudo apt-get update && sudo apt-get install -y g++-aarch64-linux-gnu qemu-user
      - if: matrix.versions == 'usual'
        run: bash .ci/run
      - if: matrix.versions == 'oldest'
        run: PIP_CONSTRAINT="$PWD/.ci/oldest.txt" make test TORCH=torch
