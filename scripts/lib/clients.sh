# shellcheck shell=bash
# Sourced after deps.sh. The other programs that talk to etmdb or read its output, installed aside for the tests.

# shellcheck source=scripts/lib/debian.sh
source scripts/lib/debian.sh

# Sets GDB_16 to Debian 13's gdb-multiarch, which runs with that release's own loader, libraries and Python.
need_gdb_16() {
    local prefix=$ETMDB_CACHE/gdb-16 new=$ETMDB_CACHE/gdb-16.new
    GDB_16=$prefix/gdb-multiarch
    [[ -x $GDB_16 ]] && return
    need_packages debian-archive-keyring
    say "unpacking Debian 13's gdb-multiarch into $prefix"
    rm -rf "$new" "$prefix"
    set_up_apt "$new/apt" trixie "$(dpkg --print-architecture)"
    private_apt apt-get -qq -y install --download-only gdb-multiarch >&2 || die "cannot download GDB 16"
    unpack "$new" "$APT"/archives/*.deb
    rm -rf "$APT"
    # --library-path, unlike LD_LIBRARY_PATH, does not reach the programs that GDB starts.
    cat >"$new/gdb-multiarch" <<'EOT'
#!/bin/sh
usr=${0%/*}/usr
libraries=$(echo "$usr"/lib/*-linux-gnu)
PYTHONHOME=$usr exec "$libraries"/ld-linux-*.so.? --library-path "$libraries" "$usr/bin/gdb-multiarch" \
    --data-directory="$usr/share/gdb" "$@"
EOT
    chmod +x "$new/gdb-multiarch"
    mv "$new" "$prefix"
}

# Sets LLDB_21.
need_lldb_21() {
    local prefix=$ETMDB_CACHE/lldb-21
    LLDB_21=$prefix/bin/lldb
    [[ -x $LLDB_21 ]] && return
    have micromamba || die "LLDB 21 comes from conda-forge. Install micromamba (https://mamba.readthedocs.io)."
    say "installing LLDB 21 from conda-forge into $prefix"
    rm -rf "$prefix"
    micromamba create -q -y -p "$prefix" -c conda-forge 'lldb=21' >&2 || die "cannot install LLDB 21 from conda-forge"
}
