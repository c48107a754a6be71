#!/usr/bin/env bash
# Runs a command with the programs that it needs on PATH, and fetches those that are missing.
#
#   tools/with.sh NEED... -- COMMAND...
#
#   server                           any Redis or Valkey: TEST_SERVER, one on PATH, or a fetched one
#   redis-server=7.0                 that version, from conda-forge; also valkey-server=9
#   kvrocks=2.14                     likewise, but it is not named in TEST_SERVER
#   promtool, nutcracker, haproxy    the one on PATH, or Debian's
#
# A server is also named in TEST_SERVER. Nothing here needs root or starts a service, and all but
# Homebrew's files go to .tools/.
set -euo pipefail

tools="$(cd "$(dirname "$0")/.." && pwd)/.tools"

main() {
  while [[ $# -gt 0 && $1 != -- ]]; do
    case $1 in
      server) need_any_server ;;
      redis-server=* | valkey-server=*) need_conda_server "$1" ;;
      kvrocks=*) need_conda "$1" ;;
      promtool) have promtool || need_debian prometheus promtool ;;
      nutcracker | haproxy) have "$1" || need_debian "$1" "$1" ;;
      *) fail "cannot provide '$1'; the top of this script lists what it can" ;;
    esac
    shift
  done
  [[ $# -gt 1 ]] || fail "usage: tools/with.sh NEED... -- COMMAND..."
  shift
  exec "$@"
}

need_any_server() {
  if [[ -n ${TEST_SERVER:-} ]]; then
    PATH="$(dirname "$TEST_SERVER"):$PATH"
    return
  elif have redis-server || have valkey-server; then
    :
  elif have apt-get; then
    need_debian redis-server redis-server
  elif have micromamba; then
    need_conda_server redis-server=8
  elif have brew; then
    brew install --quiet redis >&2
    PATH="$(brew --prefix redis)/bin:$PATH"
  else
    fail "put redis-server or valkey-server on PATH, or one of apt-get, micromamba and brew to fetch it with"
  fi
  TEST_SERVER="$(command -v redis-server || command -v valkey-server)"
  export TEST_SERVER
}

need_conda_server() {
  need_conda "$1"
  TEST_SERVER="$(command -v "${1%%=*}")"
  export TEST_SERVER
}

need_conda() {
  local package=$1 home="$tools/conda/${1/=/-}"
  if [[ ! -e $home/complete ]]; then
    have micromamba || fail "$package comes from conda-forge, which needs micromamba on PATH"
    echo "Fetching $package into $home" >&2
    rm -rf "$home"
    micromamba create --quiet --yes --prefix "$home" --channel conda-forge "$package" >&2
    touch "$home/complete"
  fi
  PATH="$home/bin:$PATH"
}

need_debian() {
  local package=$1 program=$2 home="$tools/debian/$1"
  if [[ ! -x $home/bin/$program ]]; then
    have apt-get || fail "put $program on PATH; it can be fetched only with apt-get"
    echo "Fetching $package into $home" >&2
    rm -rf "$home"
    unpack_debian "$package" "$home"
    write_launcher "$program" "$home"
    [[ $package != redis-server ]] || write_launcher redis-cli "$home"
  fi
  PATH="$home/bin:$PATH"
}

# Unpacks a package and the dependencies that this system lacks. Installing it would start its service.
unpack_debian() {
  local package=$1 home=$2 archive
  local apt=(apt-get -qq -o "Dir::State::Lists=$home/apt/lists" -o "Dir::Cache=$home/apt"
    -o "Dir::Cache::Archives=$home/apt/archives" -o Debug::NoLocking=true -o "APT::Sandbox::User=$(id -un)")
  mkdir -p "$home/apt/lists/partial" "$home/apt/archives/partial"
  "${apt[@]}" update >&2
  "${apt[@]}" install --yes --download-only --reinstall --no-install-recommends "$package" >&2
  # redis-server holds only a link to a program in redis-tools, which apt skips if it is installed.
  if [[ $package == redis-server ]]; then
    "${apt[@]}" install --yes --download-only --reinstall --no-install-recommends redis-tools >&2
  fi
  for archive in "$home"/apt/archives/*.deb; do
    dpkg-deb --extract "$archive" "$home/root"
  done
  rm -rf "$home/apt"
}

# The launcher shows the program the libraries that were unpacked beside it.
write_launcher() {
  local program=$1 home=$2 folder=usr/bin
  [[ -e $home/root/$folder/$program ]] || folder=usr/sbin
  mkdir -p "$home/bin"
  cat >"$home/bin/$program" <<LAUNCHER
#!/bin/sh
root="\$(dirname "\$0")/../root"
for libraries in "\$root"/usr/lib/*-linux-*; do
  export LD_LIBRARY_PATH="\$libraries\${LD_LIBRARY_PATH:+:\$LD_LIBRARY_PATH}"
done
exec "\$root/$folder/$program" "\$@"
LAUNCHER
  chmod +x "$home/bin/$program"
}

have() {
  command -v "$1" >/dev/null
}

fail() {
  echo "tools/with.sh: $1" >&2
  exit 1
}

main "$@"
