# shellcheck shell=bash
# Sourced by the scripts. Each need_* function makes one group of tools usable: it is silent when they are there, and
# otherwise installs them (Debian and Ubuntu) or exits with a message that names them.

# shellcheck source=scripts/lib/system.sh
source scripts/lib/system.sh
# shellcheck source=scripts/lib/debian.sh
source scripts/lib/debian.sh
# shellcheck source=scripts/lib/qemu.sh
source scripts/lib/qemu.sh

ETMDB_CACHE=${XDG_CACHE_HOME:-$HOME/.cache}/etmdb
CROSS_TARGET=aarch64-unknown-linux-gnu
ARMV7_TARGET=armv7-unknown-linux-gnueabihf

# The oldest Rust that builds etmdb (rust-version in Cargo.toml), and the one taken from conda-forge.
RUST_VERSION=1.94.0
CONDA_RUST=$ETMDB_CACHE/rust-$RUST_VERSION

need_cc() {
    if ! cc -E - <<<'#include <stdio.h>' >/dev/null 2>&1; then
        need_packages gcc libc6-dev
    fi
}

# Rust $RUST_VERSION with clippy, rustfmt and the AArch64 standard library, in $CONDA_RUST.
install_conda_rust() {
    [[ -d $CONDA_RUST/lib/rustlib/$CROSS_TARGET && -x $CONDA_RUST/bin/cargo ]] && return
    have micromamba || die "no way to install Rust $RUST_VERSION or newer with the $CROSS_TARGET target." \
        "Install rustup (https://rustup.rs) or micromamba (https://mamba.readthedocs.io), then run this again."
    say "installing Rust $RUST_VERSION from conda-forge into $CONDA_RUST"
    rm -rf "$CONDA_RUST"
    micromamba create -q -y -p "$CONDA_RUST" -c conda-forge \
        "rust=$RUST_VERSION" "rust-std-$CROSS_TARGET=$RUST_VERSION" >&2 || die "cannot install Rust from conda-forge"
}

# Selects conda's toolchain for this shell. Its default linkers are conda's own, which need an activated environment.
use_conda_rust() {
    local host
    PATH=$CONDA_RUST/bin:$PATH
    host=$(rustc --print host-tuple | tr 'a-z-' 'A-Z_')
    export "CARGO_TARGET_${host}_LINKER=cc"
}

rust_is_recent() {
    local version
    have cargo && version=$(rustc --version 2>/dev/null) || return
    read -r _ version _ <<<"$version"
    printf '%s\n' "$RUST_VERSION" "$version" | sort -C -V
}

# May change PATH.
need_rust() {
    need_cc
    have cargo || PATH=${CARGO_HOME:-$HOME/.cargo}/bin:$PATH
    rust_is_recent && return

    # Debian 13 and Ubuntu 24.04 package rustup; the distributions' own rustc is too old.
    if ! have rustup && ! have micromamba && [[ ! -d $CONDA_RUST ]] && have apt-get; then
        update_package_lists
        if apt-cache show rustup >/dev/null 2>&1; then
            need_packages rustup ca-certificates
        fi
    fi
    if have rustup; then
        # Set for this run only: the user's default toolchain stays as it is.
        export RUSTUP_TOOLCHAIN=$RUST_VERSION
        if rustup toolchain list | grep "^$RUST_VERSION-" >/dev/null; then
            rust_is_recent && return
        else
            say "installing Rust $RUST_VERSION with rustup"
            rustup toolchain install --no-self-update --profile minimal -c clippy -c rustfmt "$RUST_VERSION" >&2 &&
                rust_is_recent && return
        fi
        unset RUSTUP_TOOLCHAIN
    fi
    install_conda_rust
    use_conda_rust
}

# Makes `cargo` one that builds for AArch64. That can be another toolchain than the host's, so call this in a process
# that builds nothing for the host.
need_cross_rust() {
    need_rust
    need_cross_gcc
    [[ -d $(rustc --print target-libdir --target "$CROSS_TARGET") ]] && return
    # An existing conda toolchain means that rustup has been tried.
    if [[ ! -d $CONDA_RUST ]] && have rustup; then
        say "adding the $CROSS_TARGET target with rustup"
        rustup target add "$CROSS_TARGET" >&2 && return
    fi
    install_conda_rust
    use_conda_rust
}

# The same for Armv7. conda-forge has no standard library for it, only the source, so CARGO_STD_ARGS may ask for a build.
need_armv7_rust() {
    CARGO_STD_ARGS=()
    need_cross_rust
    need_arm_gcc
    [[ -d $(rustc --print target-libdir --target "$ARMV7_TARGET") ]] && return
    if [[ $(command -v rustc) != "$CONDA_RUST"/* ]] && have rustup; then
        say "adding the $ARMV7_TARGET target with rustup"
        rustup target add "$ARMV7_TARGET" >&2 && return
    fi
    install_conda_rust
    use_conda_rust
    if [[ ! -d $CONDA_RUST/lib/rustlib/src/rust/library ]]; then
        say "installing the source of Rust's standard library from conda-forge"
        micromamba install -q -y -p "$CONDA_RUST" -c conda-forge --no-deps "rust-src=$RUST_VERSION" >&2 ||
            die "cannot install rust-src from conda-forge"
    fi
    export RUSTC_BOOTSTRAP=1
    # shellcheck disable=SC2034 # For the caller.
    CARGO_STD_ARGS=(-Zbuild-std)
}

need_gdb() {
    need_packages gdb-multiarch=gdb-multiarch
}

need_cross_gcc() {
    need_packages gcc-aarch64-linux-gnu=aarch64-linux-gnu-gcc g++-aarch64-linux-gnu=aarch64-linux-gnu-g++
    if [[ $(aarch64-linux-gnu-gcc -print-file-name=libc.a) != /* ]]; then
        need_packages libc6-dev-arm64-cross
    fi
}

need_arm_gcc() {
    need_packages gcc-arm-linux-gnueabihf=arm-linux-gnueabihf-gcc g++-arm-linux-gnueabihf=arm-linux-gnueabihf-g++
    if [[ $(arm-linux-gnueabihf-gcc -print-file-name=libc.a) != /* ]]; then
        need_packages libc6-dev-armhf-cross
    fi
}

need_opencsd() {
    need_cc
    need_packages libopencsd-bin=trc_pkt_lister
    if ! cc -E - <<<'#include <opencsd/c_api/opencsd_c_api.h>' >/dev/null 2>&1; then
        need_packages libopencsd-dev
    fi
}

# Puts Debian 12's perf 6.1 on PATH. Later ones refuse the files that it wrote, and Ubuntu's decodes no CoreSight trace.
need_perf() {
    if grep -qx 'VERSION_CODENAME=bookworm' /etc/os-release; then
        need_packages linux-perf=perf
        [[ $(perf version) != 'perf version 6.1.'* ]] || return 0
    fi
    unpack_program "$ETMDB_CACHE/perf" bookworm linux-perf perf
    PATH=$ETMDB_CACHE/perf/bin:$PATH
}

# What the tests of perf.data, cores and recordings compare with.
need_post_mortem_tools() {
    need_packages tar=tar zstd=zstd xz-utils=xz lz4=lz4 util-linux=prlimit
    need_perf
}

# make_venv DIRECTORY PACKAGE...
make_venv() {
    local venv=$1
    shift
    [[ ! -e $venv/complete || ! -x $venv/bin/python ]] || return 0
    need_packages python3=python3
    python3 -c 'import ensurepip' 2>/dev/null || need_packages python3-venv
    say "installing $* into $venv"
    python3 -m venv --clear "$venv" || die "cannot create $venv"
    "$venv/bin/python" -m pip install -q --disable-pip-version-check "$@" >&2 || die "cannot install $*"
    touch "$venv/complete"
}

# Puts ruff and mypy (with GDB's type stubs) on PATH.
need_linters() {
    local venv=$ETMDB_CACHE/linters
    need_packages shellcheck=shellcheck git=git
    need_rust
    if ! cargo fmt --version >/dev/null 2>&1 || ! cargo clippy --version >/dev/null 2>&1; then
        have rustup || die "install rustfmt and clippy for $(rustc --version)"
        say "installing rustfmt and clippy"
        rustup component add rustfmt clippy >&2 || die "cannot install rustfmt and clippy"
    fi
    make_venv "$venv" ruff mypy types-gdb
    PATH=$venv/bin:$PATH
}
