name: Schemas

on:
  push:
    branches: [main]
  pull_request:
    types: [opened, reopened, synchronize, labeled, unlabeled]

permissions:
  contents: read

jobs:
  schemas:
    runs-on: ubuntu-latest
    timeout-minutes: 10
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 2 # A pull request is checked out as a merge, whose first parent is its base.
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Install opweld
        run: pip install .
      - name: Check the declarations
        run: opweld check --strict --run --format github
      - name: Check the generated code
        run: opweld gen --check
      - name: Check that no caller would break
        if: github.event_name == 'pull_request' && !contains(github.event.pull_request.labels.*.name, 'breaking')
        run: opweld diff HEAD^1
