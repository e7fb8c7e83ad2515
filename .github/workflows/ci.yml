name: CI
on:
  push:
    branches: [main]
  pull_request:
permissions:
  contents: read
jobs:
  linux:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Get timm's train.py
        run: |
          git clone --depth 1 https://github.com/huggingface/pytorch-image-models "$RUNNER_TEMP/timm"
          echo "TIMM_CHECKOUT=$RUNNER_TEMP/timm" >> "$GITHUB_ENV"
      - run: bash .ci/run
      - name: The tests on large models
        run: .venv/bin/pytest -n 2 -m large
      - name: timm's own tests, on every model
        run: .venv/bin/python scripts/run_timm_tests.py

  # These two have not been run yet, so a failure here is news and blocks nothing.
  other-systems:
    strategy:
      fail-fast: false
      matrix:
        os: [macos-latest, windows-latest]
    runs-on: ${{ matrix.os }}
    continue-on-error: true
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: python -m pip install -e ".[test]"
      - run: python -m pytest -n 2
