name: Newest frameworks

on:
  schedule:
    - cron: "17 4 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        include:
          - {framework: JAX, tests: tests/runtime/frameworks/jax}
          - {framework: PyTorch, tests: tests/runtime/frameworks/torch tests/nn tests/kernels/ops/blocks}
    name: ${{ matrix.framework }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.13"
      - name: Install the newest releases
        run: pip install ".[diffusers,jax,nvrtc,transformers]" accelerate peft pytest pytest-xdist
      - name: Test
        run: pytest --numprocesses=auto -m "not slow" ${{ matrix.tests }}
        env:
          OMP_NUM_THREADS: 1
