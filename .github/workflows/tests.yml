name: tests

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

jobs:
  nox:
    name: ${{ matrix.session }} on ${{ matrix.os }}, Python ${{ matrix.python }}
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, windows-latest, macos-latest]
        session: [tests, installed]
        python: ["3.11"]
        include:
          - { os: ubuntu-latest, session: lint, python: "3.11" }
          - { os: ubuntu-latest, session: old_frameworks, python: "3.11" }
          - { os: ubuntu-latest, session: middle_ray, python: "3.11" }
          - { os: ubuntu-latest, session: hugging_face, python: "3.11" }
          - { os: ubuntu-latest, session: torch_suite, python: "3.11" }
          - { os: ubuntu-latest, session: tests -- -m slow, python: "3.11" }
          - { os: ubuntu-latest, session: wine, python: "3.11" }
          - { os: ubuntu-latest, session: wine_frameworks, python: "3.11" }
          - { os: ubuntu-latest, session: rehearsal, python: "3.11" }
          # Away from Linux, the ends of the version range are small downloads.
          - { os: windows-latest, session: oldest, python: "3.10" }
          - { os: macos-latest, session: newest, python: "3.13" }
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - name: Allow the namespaces that keep the tests on loopback
        if: runner.os == 'Linux'
        run: sudo sysctl -w kernel.apparmor_restrict_unprivileged_userns=0
      - name: Install micromamba, which fetches Python for Windows
        if: startsWith(matrix.session, 'wine')
        uses: mamba-org/setup-micromamba@v2
      - run: python -m pip install nox
      - run: python -m nox -s ${{ matrix.session }}
