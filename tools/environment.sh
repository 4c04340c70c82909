# Sourced by ./dev: makes and activates the environment that Covey is built in.
# shellcheck shell=bash
cache=${COVEY_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/covey}

apt_install() {
  local sudo=()
  [[ $EUID -eq 0 ]] || sudo=(sudo)
  if ! command -v apt-get >/dev/null; then
    echo "dev: this needs Debian's packages $*, or their equivalents" >&2
    return 1
  fi
  echo "dev: installing Debian's packages: $*" >&2
  "${sudo[@]}" apt-get update -qq >&2
  "${sudo[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "$@" >&2
}

# Runs the rest of the line unless it has already succeeded for this content of FILE.
once_for() {
  local file=$1 stamp=$prefix/.covey-$(basename "$1")
  shift
  mkdir -p "$cache"
  {
    flock 9
    cmp -s "$file" "$stamp" || { "$@" >&2 && cp "$file" "$stamp"; }
  } 9>"$cache/.lock"
}

find_conda() { command -v micromamba || command -v mamba || command -v conda; }

make_conda_environment() {
  local tool=$1 file=$2
  echo "dev: setting up $prefix (once)"
  rm -rf "$prefix"
  if [[ $tool == */micromamba ]]; then
    "$tool" create --yes --quiet --prefix "$prefix" --file "$file"
  else
    "$tool" env create --quiet --prefix "$prefix" --file "$file"
  fi
}

# Makes the environment of tools/NAME-environment.yml, and prints its folder. Wheels carry parts of these.
other_environment() {
  local tool file prefix=$cache/$1-env
  file=$(dirname "${BASH_SOURCE[0]}")/$1-environment.yml
  tool=$(find_conda) && CONDA_OVERRIDE_GLIBC=2.28 once_for "$file" make_conda_environment "$tool" "$file" && echo "$prefix"
}

# Builds libcovey_cuda.so in the folder $1 and leaves it in $2. Any other arguments go to CMake.
build_cuda_library() {
  local toolkit
  toolkit=$(other_environment cuda) || { echo "CUDA comes from conda-forge, with micromamba, mamba or conda" >&2 && return 1; }
  local compiler=("$toolkit"/bin/*-conda-linux-gnu-c++)
  [[ $1/build.ninja -nt $toolkit/.covey-cuda-environment.yml ]] ||
    cmake --fresh -S "$(dirname "${BASH_SOURCE[0]}")/../src/cuda" -B "$1" -G Ninja --log-level=WARNING \
      -DCMAKE_PREFIX_PATH="$toolkit" -DCMAKE_CUDA_COMPILER="$toolkit/bin/nvcc" -DCMAKE_CXX_COMPILER="${compiler[0]}" \
      -DCMAKE_CUDA_HOST_COMPILER="${compiler[0]}" -DCMAKE_LIBRARY_OUTPUT_DIRECTORY="$2" "${@:3}" || return
  cmake --build "$1"
}

# Debian's libraries for Arm are unpacked into a folder, since installing them would tie this machine's to their versions.
unpack_arm_libraries() {
  local folder=$1 apt=$1/apt package
  rm -rf "$folder" && mkdir -p "$apt/lists/partial"
  local options=(-qq -o APT::Architecture=arm64 -o APT::Architectures=arm64 -o APT::Sandbox::User="$(id -un)"
    -o Dir::State="$apt" -o Dir::State::status=/dev/null -o Dir::Cache="$apt")
  # shellcheck disable=SC2046
  (cd "$apt" && apt-get "${options[@]}" update && apt-get "${options[@]}" download $(grep -v '^#' "$root/tools/arm-packages.txt")) || return
  for package in "$apt"/*.deb; do dpkg-deb --extract "$package" "$folder"; done
  rm -r "$apt"
  # Some libraries lie in /lib, and the links to them are absolute.
  cp -a "$folder"/lib/* "$folder/usr/lib/"
  find "$folder/usr/lib" -lname '/*' -exec sh -c 'ln -sf "$(basename "$(readlink "$1")")" "$1"' sh {} \;
}

install_arm_tools() {
  export ARM_LIBRARIES=$cache/arm
  command -v aarch64-linux-gnu-g++ qemu-aarch64 | awk 'END { exit NR != 2 }' || apt_install g++-aarch64-linux-gnu qemu-user
  once_for "$root/tools/arm-packages.txt" unpack_arm_libraries "$ARM_LIBRARIES"
}

install_debian_packages() {
  # shellcheck disable=SC2046
  apt_install $(grep -v '^#' "$root/tools/debian-packages.txt")
}

make_debian_environment() { install_debian_packages && /usr/bin/python3 -m venv "$prefix"; }

activate_environment() {
  local tool
  if tool=$(find_conda); then
    prefix=$cache/env
    once_for "$root/environment.yml" make_conda_environment "$tool" "$root/environment.yml"
    # The compiler by name, in place of conda's activation, whose flags would reach the caller's own builds.
    export CXX=$prefix/bin/c++ CC=$prefix/bin/cc CMAKE_PREFIX_PATH=$prefix${CMAKE_PREFIX_PATH:+:$CMAKE_PREFIX_PATH}
  else
    prefix=$cache/venv
    once_for "$root/tools/debian-packages.txt" make_debian_environment
    once_for "$root/tools/requirements.txt" "$prefix/bin/pip" install --quiet -r "$root/tools/requirements.txt"
  fi
  export PATH=$root/build/release/bin:$prefix/bin:$PATH
  export PYTHONPATH=$root/python:$root/build/release/python${PYTHONPATH:+:$PYTHONPATH}
  once_for "$root/tools/frameworks.txt" "$prefix/bin/pip" install --quiet -r "$root/tools/frameworks.txt"
  export CCACHE_DIR=${CCACHE_DIR:-$cache/ccache} CCACHE_BASEDIR=$root
}

# Test hosts are network namespaces, which only root can make.
install_test_tools() {
  [[ $EUID -ne 0 ]] || command -v ip nft ssh sshd | awk 'END { exit NR != 4 }' ||
    apt_install iproute2 nftables openssh-client openssh-server
}

copy_ignite() {
  command -v java mvn | awk 'END { exit NR != 2 }' || apt_install default-jre-headless maven || return
  rm -rf "$IGNITE_LIBS"
  mvn --quiet --batch-mode --file "$root/tools/ignite/pom.xml" dependency:copy-dependencies -DoutputDirectory="$IGNITE_LIBS"
}

fetch_ignite() {
  export IGNITE_LIBS=$prefix/share/ignite
  once_for "$root/tools/ignite/pom.xml" copy_ignite
}

install_slow_test_tools() {
  once_for "$root/tools/slow-test-packages.txt" "$prefix/bin/pip" install --quiet -r "$root/tools/slow-test-packages.txt"
  export OLDEST_LIBRARIES=$prefix/share/oldest-libraries
  once_for "$root/tools/oldest-libraries.txt" "$prefix/bin/pip" install --quiet --no-deps --upgrade \
    --target "$OLDEST_LIBRARIES" -r "$root/tools/oldest-libraries.txt"
  [[ $EUID -ne 0 ]] || command -v slurmctld slurmd srun chromium | awk 'END { exit NR != 4 }' ||
    apt_install slurmctld slurmd slurm-client chromium
  [[ $EUID -ne 0 ]] || once_for "$root/tools/debian-packages.txt" install_debian_packages
}
