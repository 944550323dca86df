name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  checks:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - uses: mamba-org/setup-micromamba@v2 # for MinIO
      # scripts/cluster.sh needs cgroup v1, which these runners lack.
      - run: .ci/run --no-cluster

  image-and-chart:
    runs-on: ubuntu-latest
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v4
      - uses: azure/setup-helm@v4
      - run: docker build --tag tracemill .
      - run: docker run --rm --volume "$PWD/examples:/examples:ro" tracemill validate /examples/quickstart.yaml
      - run: helm lint --strict charts/tracemill
      - run: helm package charts/tracemill --destination dist
      - uses: actions/upload-artifact@v4
        with:
          name: chart
          path: dist/*.tgz
