# shellcheck shell=bash
# A QEMU that the emulator can use. Debian and Ubuntu link their qemu-user statically from 9.1 on, and a static QEMU
# cannot load a plugin.

# etmdb looks here before it looks on PATH.
QEMU_HOME=${XDG_DATA_HOME:-$HOME/.local/share}/etmdb/qemu

# Succeeds if both emulators on PATH load plugins, and are 7.2 or later.
qemu_is_usable() {
    local qemu version
    for qemu in qemu-aarch64 qemu-arm; do
        [[ $("$qemu" -help 2>/dev/null) == *$'\n-plugin '* ]] || return 1
        read -r _ _ version _ < <("$qemu" -version)
        printf '%s\n' 7.2 "$version" | sort -C -V || return 1
    done
}

# Succeeds if the qemu-user that apt would install is usable.
qemu_package_is_usable() {
    local version
    version=$(LC_ALL=C apt-cache policy qemu-user | sed -n 's/^ *Candidate: //p')
    [[ $version == [0-9]* ]] && dpkg --compare-versions "$version" ge 1:7.2 && dpkg --compare-versions "$version" lt 1:9.1~
}

# Puts Debian 12's two emulators into $QEMU_HOME, with the libraries that they need.
unpack_qemu() {
    local new=$QEMU_HOME.new qemu library
    local root=$new/root
    unpack_packages "$root" bookworm "$(dpkg --print-architecture)" qemu-user patchelf
    rm -rf "${new:?}"/{bin,lib}
    mkdir "$new"/{bin,lib}
    # etmdb's plugin is linked against the host's C library, so QEMU must run with that one.
    find "$root" \( -name libc.so.6 -o -name libm.so.6 -o -name 'ld-linux*' \) -delete
    for qemu in qemu-aarch64 qemu-arm; do
        while read -r library; do
            cp -L "$library" "$new/lib"
        done < <(LD_LIBRARY_PATH=$root/lib/$(uname -m)-linux-gnu:$root/usr/lib/$(uname -m)-linux-gnu \
            ldd "$root/usr/bin/$qemu" | sed -n 's|.* => \(.*/etmdb/qemu.new/root/.*\) (0x.*|\1|p')
        # A wrapper script would change the program's environment.
        # shellcheck disable=SC2016 # The loader expands it.
        "$root/usr/bin/patchelf" --force-rpath --set-rpath '$ORIGIN/../lib' --output "$new/bin/$qemu" "$root/usr/bin/$qemu"
        chmod +x "$new/bin/$qemu"
    done
    rm -rf "$root"
    PATH=$new/bin:$PATH qemu_is_usable || die "Debian 12's QEMU does not run here: $("$new/bin/qemu-arm" -version 2>&1)"
    rm -rf "$QEMU_HOME"
    mv "$new" "$QEMU_HOME"
    say "QEMU is in $QEMU_HOME, where etmdb looks for it"
}

# Puts a usable qemu-aarch64 and qemu-arm on PATH.
need_qemu_user() {
    PATH=$QEMU_HOME/bin:$PATH
    ! qemu_is_usable || return 0
    have apt-get || die "install QEMU 7.2 or later for user mode, linked dynamically and with plugins"
    if ! have qemu-aarch64; then
        update_package_lists
        if qemu_package_is_usable; then
            need_packages qemu-user
            ! qemu_is_usable || return 0
        fi
    fi
    unpack_qemu
    hash -r
}
