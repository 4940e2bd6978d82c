# shellcheck shell=bash
# Sourced by every script: the checkout, the folder that set-up installs into, and the installers.
set -euo pipefail

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
tools=${LUTHIER_HOME:-${XDG_CACHE_HOME:-$HOME/.cache}/luthier}
# shellcheck disable=SC2034
binaries=${CARGO_TARGET_DIR:-$root/target}/release
export HF_HUB_DISABLE_TELEMETRY=1 PIP_DISABLE_PIP_VERSION_CHECK=1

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
