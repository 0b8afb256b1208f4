# The sessions that .ci/run calls, side by side.
name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  nox:
    name: ${{ matrix.session }}
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        session: [lint, test, slow, clients, peers, formats, pythons, neuron_xla]
    env:
      # PyPI's torch takes gigabytes of a small disk, even without a second copy.
      PIP_NO_CACHE_DIR: "1"
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - uses: actions/setup-python@v7
        with:
          python-version: "3.11"
      - if: contains(fromJSON('["formats", "pythons", "neuron_xla"]'), matrix.session)
        uses: mamba-org/setup-micromamba@v3
        with:
          init-shell: none
      - if: matrix.session != 'slow'
        run: ./dev ${{ matrix.session }}
      - if: matrix.session == 'slow'
        run: sudo apt-get update && sudo apt-get install -y g++-aarch64-linux-gnu qemu-user
      # The Ray tests make network namespaces, which needs root.
      - if: matrix.session == 'slow'
        run: sudo --preserve-env env "PATH=$PATH" ./dev slow
