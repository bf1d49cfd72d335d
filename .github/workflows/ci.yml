name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  make:
    name: make ${{ matrix.target }}
    runs-on: ubuntu-latest
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        target: [test, test-slow, test-lowest, lint, docs, notebooks]
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
          cache: pip
      # torch's CUDA build is large, and `test-lowest` installs a second one.
      - run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - run: make ${{ matrix.target }}
      - if: matrix.target == 'docs'
        uses: actions/upload-artifact@v4
        with:
          name: site
          path: out/site
