name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    container:
      # Debian 12, whose packages the tests expect.
      image: rust:1.95-bookworm
      # The tests make user and network namespaces, which the default profiles forbid.
      options: --init --privileged --shm-size 1g
    steps:
      - uses: actions/checkout@v4
      - uses: mamba-org/setup-micromamba@v2
        with:
          micromamba-binary-path: /usr/local/bin/micromamba
          init-shell: none
      - run: echo 0 >/proc/sys/kernel/apparmor_restrict_unprivileged_userns
      - run: rustup component add clippy rustfmt
      - run: .ci/run
