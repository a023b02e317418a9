# shellcheck shell=bash
# Sourced by the scripts. Each need_* function makes one group of tools usable: it is silent when they are there, and
# otherwise installs them (Debian and Ubuntu) or exits with a message that names them.

ETMDB_CACHE=${XDG_CACHE_HOME:-$HOME/.cache}/etmdb
CROSS_TARGET=aarch64-unknown-linux-gnu
ARMV7_TARGET=armv7-unknown-linux-gnueabihf

# The oldest Rust that builds etmdb (rust-version in Cargo.toml), and the one taken from conda-forge.
RUST_VERSION=1.94.0
CONDA_RUST=$ETMDB_CACHE/rust-$RUST_VERSION

say() {
    printf '%s: %s\n' "${0##*/}" "$*" >&2
}

die() {
    say "$@"
    exit 1
}

have() {
    command -v "$1" >/dev/null
}

as_root() {
    if ((EUID == 0)); then
        "$@"
    elif have sudo; then
        sudo "$@"
    else
        die "sudo is missing; run this as root: $*"
    fi
}

# need_packages PACKAGE[=COMMAND]...
# A package is not needed when its COMMAND is on PATH, however it got there.
need_packages() {
    local spec package missing=()
    for spec; do
        package=${spec%%=*}
        if [[ $spec == *=* ]] && have "${spec#*=}"; then
            continue
        fi
        if [[ $(dpkg-query -W -f '${db:Status-Status}\n' "$package" 2>/dev/null) != installed* ]]; then
            missing+=("$package")
        fi
    done
    ((${#missing[@]})) || return 0

    have apt-get || die "install this system's equivalents of these Debian packages: ${missing[*]}"
    say "installing ${missing[*]}"
    # One unreachable third-party source fails the update without affecting these packages.
    as_root apt-get -qq update >&2 || say "apt-get update failed; trying with the package lists at hand"
    as_root env DEBIAN_FRONTEND=noninteractive apt-get -qq -o DPkg::Lock::Timeout=300 \
        install -y --no-install-recommends "${missing[@]}" >/dev/null || die "cannot install ${missing[*]}"
}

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
        as_root apt-get -qq update >&2 || true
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

need_qemu_user() {
    need_packages qemu-user=qemu-aarch64
}

# Sets QEMU_10 to a qemu-aarch64 of version 10, whose stub and plugin interface differ from those of Debian 12's 7.2.
need_qemu_10() {
    local prefix=$ETMDB_CACHE/qemu-10
    QEMU_10=$prefix/bin/qemu-execve-aarch64
    [[ -x $QEMU_10 ]] && return
    if [[ $(qemu-aarch64 -version 2>/dev/null) == *"version 10."* ]]; then
        QEMU_10=$(command -v qemu-aarch64)
        return
    fi
    have micromamba || die "QEMU 10 comes from conda-forge. Install micromamba (https://mamba.readthedocs.io)."
    say "installing QEMU 10 from conda-forge into $prefix"
    rm -rf "$prefix"
    micromamba create -q -y -p "$prefix" -c conda-forge 'qemu-execve-aarch64=10' >&2 ||
        die "cannot install QEMU 10 from conda-forge"
}

# QEMU, and what tests/vm/build-guest runs.
need_qemu_system() {
    need_cross_gcc
    need_packages qemu-system-arm=qemu-system-aarch64 make=make cpio=cpio xz-utils=xz util-linux=setpriv \
        debian-archive-keyring
}

need_opencsd() {
    need_cc
    need_packages libopencsd-bin=trc_pkt_lister
    if ! cc -E - <<<'#include <opencsd/c_api/opencsd_c_api.h>' >/dev/null 2>&1; then
        need_packages libopencsd-dev
    fi
}

# What the tests of perf.data, cores and recordings compare with. Debian builds perf with OpenCSD.
need_post_mortem_tools() {
    need_packages linux-perf=perf tar=tar zstd=zstd xz-utils=xz lz4=lz4 util-linux=prlimit
    [[ $(ldd "$(command -v perf)" 2>&1) == *opencsd* ]] ||
        say "perf is not linked with OpenCSD, so the tests that compare with it will fail; install Debian's linux-perf"
}

# Puts ruff and mypy (with GDB's type stubs) on PATH.
need_linters() {
    local venv=$ETMDB_CACHE/linters
    need_packages shellcheck=shellcheck python3=python3
    need_rust
    if ! cargo fmt --version >/dev/null 2>&1 || ! cargo clippy --version >/dev/null 2>&1; then
        have rustup || die "install rustfmt and clippy for $(rustc --version)"
        say "installing rustfmt and clippy"
        rustup component add rustfmt clippy >&2 || die "cannot install rustfmt and clippy"
    fi
    if [[ ! -e $venv/complete || ! -x $venv/bin/python ]]; then
        python3 -c 'import ensurepip' 2>/dev/null || need_packages python3-venv
        say "installing ruff, mypy and types-gdb into $venv"
        python3 -m venv --clear "$venv" || die "cannot create $venv"
        "$venv/bin/pip" install -q --disable-pip-version-check ruff mypy types-gdb >&2 ||
            die "cannot install ruff, mypy and types-gdb"
        touch "$venv/complete"
    fi
    PATH=$venv/bin:$PATH
}
