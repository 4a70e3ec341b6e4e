# shellcheck shell=bash
# Set-up shared by quickstart, check, bench and guest, which source this file.
# Each function installs only what is missing, and says so on standard error.
#
#   STOKER_DEPS         where Python environments are kept (default: ~/.cache/stoker-deps)
#   STOKER_TORCH_FROM   conda, distribution or pypi, to override the choice of PyTorch
#   STOKER_TORCH_INDEX  a pip index with CPU builds of PyTorch, used in place of PyPI

TOP=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
DEPS=${STOKER_DEPS:-${XDG_CACHE_HOME:-$HOME/.cache}/stoker-deps}

BUILD_PACKAGES=(build-essential meson ninja-build pkg-config libfuse3-dev fuse3 libglib2.0-dev
  libxxhash-dev libsqlite3-dev libjansson-dev libzstd-dev zlib1g-dev libmetis-dev libcurl4-openssl-dev)
# shellcheck disable=SC2034 # for those that source this file
MPI_PACKAGES=(libopenmpi-dev openmpi-bin iproute2)
GUEST_PACKAGES=(busybox-static cachefilesd nfs-common nfs-kernel-server rpcbind)
S3_SERVER_PACKAGES=(minio-server garage)
CONDA_PACKAGES=(python=3.12 pip 'pytorch=*=cpu*' 'torchvision=*=cpu*' rclone)

say() { printf '==> %s\n' "$*" >&2; }

die() {
  printf '%s: %s\n' "${0##*/}" "$*" >&2
  exit 1
}

have() { command -v "$1" >/dev/null; }

# Runs a command and shows its output only if it fails.
quietly() {
  local output
  output=$("$@" 2>&1) && return
  printf '%s\n' "$output" >&2
  die "failed: $*"
}

apt_get() {
  local command=(env DEBIAN_FRONTEND=noninteractive apt-get -o DPkg::Lock::Timeout=300 "$@")
  if ((EUID != 0)); then
    have sudo || die "'apt-get $*' needs root, and there is no sudo"
    command=(sudo "${command[@]}")
  fi
  quietly "${command[@]}"
}

update_package_lists() {
  [[ -n ${package_lists_fresh:-} ]] || apt_get update
  package_lists_fresh=yes
}

is_installed() { [[ $(dpkg-query -W -f '${db:Status-Status}\n' "$1" 2>/dev/null) =~ (^|$'\n')installed ]]; }

need_packages() {
  have dpkg-query || die "set-up needs Debian or Ubuntu; elsewhere, install the equivalents of: $*"
  local package missing=()
  for package; do
    is_installed "$package" || missing+=("$package")
  done
  ((${#missing[@]})) || return 0
  say "Installing with apt: ${missing[*]}"
  update_package_lists
  apt_get install -y --no-install-recommends "${missing[@]}"
}

need_build_tools() { need_packages "${BUILD_PACKAGES[@]}"; }

# need_root REASON: sets AS_ROOT to the words that run a command as root.
AS_ROOT=()
need_root() {
  ((EUID != 0)) || return 0
  have sudo || die "$1, which needs root, and there is no sudo"
  AS_ROOT=(sudo --preserve-env --set-home)
}

need_fuse_device() {
  [[ -e /dev/fuse ]] ||
    die "/dev/fuse is missing: run 'modprobe fuse', or start the container with --device /dev/fuse --cap-add SYS_ADMIN"
  ((${#AS_ROOT[@]})) || [[ -r /dev/fuse && -w /dev/fuse ]] ||
    die "no permission on /dev/fuse: run 'sudo chmod 666 /dev/fuse'"
}

digest() { sha256sum | cut -c1-12; }

make_conda_environment() {
  say "Installing from conda-forge into $ENVIRONMENT: ${CONDA_PACKAGES[*]}"
  quietly micromamba create -y -p "$ENVIRONMENT" --override-channels -c conda-forge "${CONDA_PACKAGES[@]}"
}

make_distribution_environment() {
  quietly /usr/bin/python3 -m venv --without-pip --system-site-packages "$ENVIRONMENT"
}

make_pypi_environment() {
  need_packages python3-venv ca-certificates
  say "Installing with pip into $ENVIRONMENT: torch torchvision"
  [[ -n ${STOKER_TORCH_INDEX:-} ]] ||
    say "PyPI's build includes CUDA and takes several GB; STOKER_TORCH_INDEX can name an index of CPU builds"
  quietly /usr/bin/python3 -m venv "$ENVIRONMENT"
  quietly "$PYTHON" -m pip install ${STOKER_TORCH_INDEX:+--index-url "$STOKER_TORCH_INDEX"} torch torchvision
}

# Sets ENVIRONMENT and PYTHON to an environment with PyTorch from conda, distribution or pypi.
# Its name follows from what goes into it, so every checkout finds it again.
need_torch_from() {
  local origin=${STOKER_TORCH_FROM:-$1} key
  case $origin in
    conda) key=${CONDA_PACKAGES[*]} ;;
    distribution) need_packages python3 python3-torchvision && key=$(/usr/bin/python3 -V) ;;
    pypi) need_packages python3 && key="$(/usr/bin/python3 -V) ${STOKER_TORCH_INDEX:-}" ;;
    *) die "STOKER_TORCH_FROM is '$origin', not conda, distribution or pypi" ;;
  esac
  ENVIRONMENT=$DEPS/$origin-$(digest <<<"$key")
  PYTHON=$ENVIRONMENT/bin/python

  mkdir -p "$DEPS"
  {
    flock 9
    if [[ ! -e $ENVIRONMENT/.complete ]]; then
      rm -rf "$ENVIRONMENT"
      "make_${origin}_environment"
      touch "$ENVIRONMENT/.complete"
    fi
  } 9>"$ENVIRONMENT.lock"
}

distribution_has_torchvision() {
  is_installed python3-torchvision && return
  update_package_lists
  [[ $(LC_ALL=C apt-cache policy python3-torchvision) =~ Candidate:\ [0-9] ]]
}

# Any PyTorch with torchvision, a CPU build if possible.
need_torch() {
  if have micromamba; then
    need_torch_from conda
  elif distribution_has_torchvision; then
    need_torch_from distribution
  else
    need_torch_from pypi
  fi
}

# A recent PyTorch and all of requirements.txt. The distributions' builds are too old for mapped loads.
need_test_environment() {
  if have micromamba; then need_torch_from conda; else need_torch_from pypi; fi

  local requirements=$TOP/tools/requirements.txt stamp
  stamp=$ENVIRONMENT/.requirements-$(digest <"$requirements")
  {
    flock 9
    if [[ ! -e $stamp ]]; then
      say "Installing with pip into $ENVIRONMENT: $(grep -o '^[a-z][a-z0-9_-]*' "$requirements" | xargs)"
      quietly "$PYTHON" -m pip install -r "$requirements"
      touch "$stamp"
    fi
  } 9>"$ENVIRONMENT.lock"
}

# Sets RCLONE. Call after need_test_environment, whose conda branch brings a recent one.
need_rclone() {
  export RCLONE=${RCLONE:-$ENVIRONMENT/bin/rclone}
  have "$RCLONE" && return
  have rclone || need_packages rclone
  RCLONE=rclone
}

# Sets MINIO and GARAGE, unless both are set. Debian packages neither.
need_s3_servers() {
  need_packages iproute2 openssl
  [[ -z ${MINIO:-} || -z ${GARAGE:-} ]] || return 0
  local prefix=$DEPS/s3-servers
  export MINIO=$prefix/bin/minio GARAGE=$prefix/bin/garage
  mkdir -p "$DEPS"
  {
    flock 9
    if [[ ! -e $prefix/.complete ]]; then
      have micromamba || die "the tests of buckets need micromamba, or MINIO and GARAGE set to those programs"
      say "Installing from conda-forge into $prefix: ${S3_SERVER_PACKAGES[*]}"
      rm -rf "$prefix"
      quietly micromamba create -y -p "$prefix" --override-channels -c conda-forge "${S3_SERVER_PACKAGES[@]}"
      touch "$prefix/.complete"
    fi
  } 9>"$prefix.lock"
}

# unpack_packages DIRECTORY PACKAGE...: adds their files to DIRECTORY, and runs none of their scripts.
unpack_packages() (
  mkdir -p "$1"/{debs,usr/{bin,lib,sbin}} && cd "$1" || exit
  shift
  ln -s usr/{bin,lib,sbin} .
  (cd debs && quietly apt-get download "$@") || exit
  for package in debs/*.deb; do
    dpkg-deb --fsys-tarfile "$package" |
      tar x --keep-directory-symlink --exclude='*/kernel/sound' --exclude='*/drivers/'{gpu,media,net,scsi,usb} || exit
  done
  rm -r debs
)

# Sets PROMETHEUS and PROMTOOL. Installing their packages would start a server, so they are only unpacked.
need_prometheus() {
  local files=$DEPS/prometheus packages=(prometheus)
  export PROMETHEUS=$files/bin/prometheus PROMTOOL=$files/bin/promtool
  [[ ! -e $files/.complete ]] || return 0
  update_package_lists
  if [[ $(LC_ALL=C apt-cache policy promtool) =~ Candidate:\ [0-9] ]]; then packages+=(promtool); fi
  say "Unpacking Prometheus into $files"
  rm -rf "$files"
  unpack_packages "$files" "${packages[@]}" || die "could not unpack: ${packages[*]}"
  touch "$files/.complete"
}

# What apt would have to add to this machine to install the packages.
missing_for() { apt-get install -s --no-install-recommends "$@" | awk '$1 == "Inst" { print $2 }'; }

# The packages of the distribution's current kernel and its modules.
kernel_packages() {
  local name
  for name in linux-image-amd64 linux-image-generic; do
    apt-cache depends --recurse --important "$name" 2>/dev/null |
      grep -E '^linux-(image|modules|modules-extra)-[0-9]' && return
  done
  die "apt knows of no kernel for the guest"
}

# Sets STOKER_GUEST to the files that tools/guest adds to this machine's. Installing them would change how
# the machine boots and start an NFS server, so they are only unpacked.
need_guest() {
  [[ $(uname -m) == x86_64 ]] || die "the guest runs this machine's programs, and is for x86-64 only"
  need_packages e2fsprogs iproute2 kmod netbase qemu-system-x86 xz-utils zstd
  export STOKER_GUEST=$DEPS/guest
  mkdir -p "$DEPS"
  {
    flock 9
    if [[ ! -e $STOKER_GUEST/.complete ]]; then
      say "Unpacking a kernel and an NFS server into $STOKER_GUEST"
      update_package_lists
      rm -rf "$STOKER_GUEST"
      local packages
      mapfile -t packages < <({
        kernel_packages
        missing_for "${GUEST_PACKAGES[@]}"
        printf '%s\n' "${GUEST_PACKAGES[@]}"
      } | sort -u)
      unpack_packages "$STOKER_GUEST" "${packages[@]}" || die "could not unpack: ${packages[*]}"
      quietly /sbin/depmod -b "$STOKER_GUEST" "$(ls "$STOKER_GUEST/lib/modules")"
      touch "$STOKER_GUEST/.complete"
    fi
  } 9>"$STOKER_GUEST.lock"
}

# build DIRECTORY [MESON OPTION...]
build() {
  local directory=$1
  shift
  say "Building in $directory"
  if [[ ! -e $directory/build.ninja ]]; then
    quietly meson setup "$directory" "$TOP" "$@"
  elif (($#)); then
    quietly meson configure "$directory" "$@"
  fi
  quietly ninja -C "$directory"
}

# Builds in build/, unless STOKER and SLOWSHARE both name programs already.
need_programs() {
  [[ -n ${STOKER:-} && -n ${SLOWSHARE:-} ]] && return
  need_build_tools
  build "$TOP/build"
}

# Replaces the shell with a package of tools/, as root after need_root.
# Unlike with "python -m", nothing in the current directory can shadow it.
run_module() {
  exec "${AS_ROOT[@]}" "$PYTHON" -B -c 'import runpy, sys
sys.path[0] = sys.argv.pop(1)
runpy.run_module(sys.argv.pop(1), run_name="__main__")' "$TOP/tools" "$@"
}
