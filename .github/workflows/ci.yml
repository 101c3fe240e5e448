name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ci-${{ github.ref }}
  cancel-in-progress: true

jobs:
  check:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    # Ubuntu's `chromium` package is a stub for a snap. `--init` reaps the processes that the tests orphan on purpose.
    container:
      image: debian:12
      options: --init
    steps:
      - name: Install the build tools
        run: |
          apt-get update -qq
          apt-get install -qq --no-install-recommends bzip2 ca-certificates gcc git libc6-dev make zstd
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      # pip's torch for Linux brings gigabytes of CUDA. With this one on the environment's path, `make` keeps it.
      - name: Install Python and a CPU build of torch
        run: |
          micromamba create -q -y -p /opt/python -c conda-forge python=3.11 'pytorch=2.13.0=cpu*'
          /opt/python/bin/python -m venv .venv
          echo /opt/python/lib/python3.11/site-packages > .venv/lib/python3.11/site-packages/torch.pth
      - uses: actions/cache@v4
        with:
          path: ~/.cache/huggingface/hub
          key: test-models-1
      - run: .ci/run
        env:
          PYTHON: /opt/python/bin/python
