# shellcheck shell=bash
# Sourced after deps.sh. Other versions of the programs that etmdb works with, installed aside for `scripts/test --all`.

GDB_16=$ETMDB_CACHE/gdb-trixie/bin/gdb-multiarch
GDB_SUITE=$ETMDB_CACHE/gdb-suite/gdb/testsuite
LLDB_21=$ETMDB_CACHE/lldb-trixie/bin/lldb-21

need_gdb_16() {
    # shellcheck disable=SC2016 # The wrapper expands it.
    unpack_program "${GDB_16%/bin/*}" trixie gdb-multiarch gdb-multiarch '--data-directory="$root/usr/share/gdb"'
}

need_lldb_21() {
    unpack_program "${LLDB_21%/bin/*}" trixie-backports lldb-21 lldb-21
}

# need_built_qemu MAJOR_VERSION SUITE
# Builds qemu-aarch64 and qemu-arm into $ETMDB_CACHE/qemu-user-MAJOR_VERSION, from the source that Debian has in SUITE.
# Debian's own builds of these versions are static.
need_built_qemu() {
    local prefix=$ETMDB_CACHE/qemu-user-$1 suite=$2 venv=$ETMDB_CACHE/qemu-build-tools
    local work=$prefix.new
    [[ ! -d $prefix ]] || return 0
    need_packages make=make ninja-build=ninja pkgconf=pkg-config libglib2.0-dev xz-utils=xz bzip2=bzip2 \
        device-tree-compiler=dtc
    make_venv "$venv" meson pycotap qemu.qmp setuptools wheel distlib
    say "building QEMU $1 into $prefix, which takes a few minutes"
    rm -rf "$work"
    set_up_apt "$work/apt" "$suite" "$(dpkg --print-architecture)"
    sed -i 's/^deb /deb-src /' "$APT/sources.list"
    (
        cd "$work" &&
            private_apt apt-get -qq --error-on=any update &&
            private_apt apt-get -qq source --download-only --only-source qemu &&
            tar -xf qemu_"$1".*.orig.tar.xz && cd qemu-"$1".*/ &&
            ./configure --python="$venv/bin/python" --target-list=aarch64-linux-user,arm-linux-user --enable-plugins \
                --without-default-features --disable-download --disable-install-blobs --disable-werror \
                --disable-debug-info -Doptimization=0 &&
            ninja -C build qemu-aarch64 qemu-arm &&
            install -D -t "$work/bin" build/qemu-{aarch64,arm}
    ) >"$work/log" 2>&1 || die "cannot build QEMU $1: see $work/log"
    mv "$work/bin" "$prefix"
    rm -rf "$work"
}

# GDB 16's own tests, and DejaGnu, which runs them. They are under the GPL, so they stay out of the checkout.
need_gdb_suite() {
    local prefix=${GDB_SUITE%/gdb/testsuite}
    local new=$prefix.new
    need_packages dejagnu=runtest xz-utils=xz
    [[ ! -d $prefix ]] || return 0
    unpack_packages "$new" trixie "$(dpkg --print-architecture)" gdb-source
    tar -xf "$new/usr/src/gdb.tar.xz" -C "$new" --strip-components=1 gdb/gdb/testsuite gdb/include/dwarf2.{h,def}
    rm -rf "${new:?}/usr"
    mv "$new" "$prefix"
}
