#!/usr/bin/env bash
# Installs real client libraries into .tools/clients/, and runs the ordinary work in tests/clients/
# through the default rules. Any finding fails it. Needs npm, pip, a server on PATH and Debian's
# gcc, libhiredis-dev, golang-go and golang-github-gomodule-redigo-dev.
# Arguments name the workloads to run; the default is all.
set -euo pipefail

cd "$(dirname "$0")/.."
clients=$PWD/.tools/clients
export NODE_PATH=$clients/node_modules PYTHONPATH=$clients/pip
export GO111MODULE=off GOPATH=/usr/share/gocode

npm install --prefix "$clients" --ignore-scripts --omit=optional --no-audit --no-fund --silent \
  bullmq@6.9.0 ioredis@6.2.0 redis@6.4.0
python3 -m pip install --target "$PYTHONPATH" --upgrade --only-binary :all: --quiet \
  celery==5.7.0 django==5.2.20 kombu==5.7.0 packaging==26.4 redis==8.2.1 ruff==0.17.8 valkey-glide==2.5.3

"$PYTHONPATH/bin/ruff" check --no-cache --line-length 100 tests/clients
"$PYTHONPATH/bin/ruff" format --no-cache --line-length 100 --check tests/clients
gofmt tests/clients/redigo.go | diff tests/clients/redigo.go -
go vet tests/clients/redigo.go

go build -o "$clients/redigo" tests/clients/redigo.go
cc -Wall -Wextra -Werror -o "$clients/hiredis" tests/clients/hiredis.c -lhiredis

cargo build --quiet
[[ $# -gt 0 ]] || set -- tests/clients/*.{py,cjs,go,c}
for workload in "$@"; do
  case $workload in
    *.py) command=(python3 "$workload") ;;
    *.cjs) command=(node "$workload") ;;
    *) command=("$clients/$(basename "${workload%.*}")") ;;
  esac
  echo "== $workload"
  "${CARGO_TARGET_DIR:-target}/debug/respguard" run --sandbox --fail-on warn -- "${command[@]}"
done
