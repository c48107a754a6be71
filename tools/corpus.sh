#!/usr/bin/env bash
# Installs libraries that ship Lua scripts into .tools/corpus/, and judges those scripts.
# Needs npm and pip. Nothing that is installed gets run. Arguments go to cargo, as in --release.
set -euo pipefail

cd "$(dirname "$0")/.."
corpus=.tools/corpus

npm install --prefix "$corpus/npm" --ignore-scripts --omit=optional --no-audit --no-fund --silent \
  bullmq@6.9.0 bull@4.16.5 redlock@4.2.0 redlock-5@npm:redlock@5.0.0-beta.2
python3 -m pip install --target "$corpus/pip" --upgrade --no-deps --only-binary :all: --quiet \
  redis==8.2.1 celery==5.7.0 kombu==5.7.0

cargo test --test corpus "$@" -- --nocapture
