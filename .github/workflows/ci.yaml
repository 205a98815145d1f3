name: CI

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "17 3 * * *"

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.event_name }}-${{ github.ref }}
  cancel-in-progress: true

env:
  MIDPLAN_TIME_SCALE: "2" # shared runners stall now and then

jobs:
  test:
    name: make test (Python ${{ matrix.python }})
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        python: ["3.11", "3.13"]
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
          fetch-depth: 0  # The upgrade test runs earlier releases.
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
          cache: pip
          cache-dependency-path: constraints.txt
      - uses: actions/cache@v4
        with:
          path: ~/.cache/midplan
          key: programs-${{ hashFiles('e2e/src/midplan/cluster/binaries.py') }}
      - uses: actions/setup-go@v5
        with:
          go-version-file: examples/go/go.mod
          cache: false
      - name: Unpack promtool
        working-directory: ${{ runner.temp }}
        run: |
          sudo apt-get update -qq
          apt-get download -qq prometheus
          dpkg-deb -x prometheus_*.deb prometheus
          echo "$PWD/prometheus/usr/bin" >>"$GITHUB_PATH"
      - run: make test ARGS=--without-core
      - uses: actions/upload-artifact@v4
        if: failure()
        with:
          name: test-${{ matrix.python }}
          path: artifacts/
          if-no-files-found: ignore

  kind:
    name: make e2e, and each night make e2e-all (kind)
    runs-on: ubuntu-24.04
    timeout-minutes: 180
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.13"
          cache: pip
          cache-dependency-path: constraints.txt
      - uses: helm/kind-action@v1
        with:
          version: v0.30.0
          install_only: true
      # Named, so that a broken kind fails the job and is not replaced by the local cluster.
      - run: MIDPLAN_CLUSTER=kind make e2e
        if: github.event_name != 'schedule'
      - run: make e2e-all
        if: github.event_name == 'schedule'
      - uses: actions/upload-artifact@v4
        if: failure()
        with:
          name: kind
          path: artifacts/
          if-no-files-found: ignore
