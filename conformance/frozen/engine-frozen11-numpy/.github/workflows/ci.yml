name: CI

on:
  push:
  pull_request:
  # Core changes too, also while this repository does not.
  schedule:
    - cron: "17 4 * * 1"

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    env:
      # A repository variable: the git URL of engine, with @TAG to pin a release.
      ENGINE_GIT_URL: ${{ vars.ENGINE_GIT_URL }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - name: Install engine, its conformance kit and this plugin
        run: |
          url="git+${ENGINE_GIT_URL:?Set the repository variable ENGINE_GIT_URL}"
          pip install "$url" "$url#subdirectory=conformance" pytest hatchling .
      - run: pytest
