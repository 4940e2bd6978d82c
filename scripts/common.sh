# shellcheck shell=bash
# Sourced by every script: the checkout, the folder that set-up installs into, and the installers.
set -euo pipefail

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
tools=${LUTHIER_HOME:-${XDG_CACHE_HOME:-$HOME/.cache}/luthier}
# shellcheck disable=SC2034
binaries=${CARGO_TARGET_DIR:-$root/target}/release
export HF_HUB_DISABLE_TELEMETRY=1 PIP_DISABLE_PIP_VERSION_CHECK=1
# A wait of years, which some machines ask for, overflows in the Hub's Python client.
export HF_HUB_ETAG_TIMEOUT=300

say() { printf '\n== %s\n' "$*" >&2; }
fail() {
  printf 'error: %s\n' "$*" >&2
  exit 1
}

# install_packages ENVIRONMENT REQUIREMENTS [PIP_OPTION...]: does nothing when that list is already installed.
install_packages() {
  local environment=$tools/$1 requirements=$2
  shift 2
  local stamp
  stamp=$environment/installed-$(cksum <"$requirements" | cut -d' ' -f1)
  [ ! -e "$stamp" ] || return 0
  say "Installing ${requirements#"$root"/} into $environment"
  if [ ! -x "$environment/bin/pip" ]; then
    python3 -c 'import sys; sys.exit(sys.version_info < (3, 10))' || fail "Python 3.10 or newer is needed as python3"
    python3 -m venv --clear "$environment" || fail "python3 cannot make a virtual environment (Debian and Ubuntu: install python3-venv)"
  fi
  "$environment/bin/pip" install --quiet --no-compile "$@" --requirement "$requirements"
  touch "$stamp"
}

# Installs libtorch and links it as .libtorch, where .cargo/config.toml points every cargo command.
install_libtorch() {
  if nvidia-smi --list-gpus >/dev/null 2>&1; then
    install_packages python "$root/requirements/torch.txt"
  else
    install_packages python "$root/requirements/libtorch-cpu.txt" --no-deps
  fi
  local packages
  packages=$("$tools/python/bin/python" -c 'import sysconfig; print(sysconfig.get_path("platlib"))')
  ln -sfn "$packages/torch" "$tools/libtorch"
  ln -sfn "$packages/torch" "$root/.libtorch"
}

# install_from_conda PROGRAM PACKAGE: fails quietly where there is no conda, or it has no such package.
install_from_conda() {
  local conda
  conda=$(type -P micromamba mamba conda | head -n 1) || true
  [ -n "$conda" ] || return 1
  rm -rf "$tools/servers/$1"
  "$conda" create --yes --quiet --prefix "$tools/servers/$1" --override-channels --channel conda-forge "$2" >/dev/null 2>&1
}

# unpack_from_apt PROGRAM PACKAGE: with the libraries that the machine lacks. It needs no root, and starts no service.
unpack_from_apt() {
  command -v apt-get >/dev/null || return 1
  local work=$tools/servers/.$1 package
  local apt=(apt-get -qq -o "Dir::State::Lists=$work/lists" -o "Dir::Cache=$work/cache" -o Debug::NoLocking=1
    -o "APT::Sandbox::User=$(id -un)")
  rm -rf "$work" "$tools/servers/$1"
  mkdir -p "$work/lists/partial" "$work/cache/archives/partial"
  "${apt[@]}" update 2>&1 | grep -v '^rm: ' >&2 || true
  "${apt[@]}" install --download-only --reinstall --no-install-recommends "$2" >/dev/null || return 1
  for package in "$work"/cache/archives/*.deb; do
    dpkg-deb --extract "$package" "$work/root" || return 1
  done
  mv "$work/root" "$tools/servers/$1" && rm -rf "$work"
}

# Installs whichever of Postgres and NATS `luthier up` cannot find.
install_servers() {
  local program package
  for package in postgresql nats-server; do
    program=${package%ql}
    ! "$binaries/luthier" up --locate "$program" >/dev/null 2>&1 || continue
    say "Installing $package into $tools/servers"
    install_from_conda "$program" "$package" || unpack_from_apt "$program" "$package" ||
      fail "cannot install $package from conda-forge or with apt; install it with your system's package manager"
  done
}
