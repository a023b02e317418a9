# shellcheck shell=bash
# Sourced after deps.sh. Real AArch64 programs, in a sysroot for each release of Debian: $REAL_PROGRAMS/12 and /13.

REAL_PROGRAMS=$ETMDB_CACHE/real-programs
REAL_PROGRAM_NAMES=(jq python3 bash perl gawk sqlite3 git xz redis lighttpd go rust musl queue ring)
declare -A DEBIAN_SUITES=([12]=bookworm [13]=trixie)
# The arm64 packages that each program needs. libc-bin has the C.UTF-8 locale.
declare -A REAL_PROGRAM_PACKAGES=(
    [jq]=jq [python3]='python3-minimal libc-bin' [bash]='bash libc-bin' [perl]='perl-base libc-bin' [gawk]=gawk
    [sqlite3]=sqlite3 [git]=git [xz]=xz-utils [redis]=redis-server [lighttpd]=lighttpd [go]=libc6 [rust]=libgcc-s1
    [musl]=musl-dev [queue]=libc6 [ring]=libc6
)

# add_to_sysroot RELEASE NAME...
# Unpacks the packages of those programs that the release's sysroot lacks.
add_to_sysroot() {
    local root=$REAL_PROGRAMS/$1 suite=${DEBIAN_SUITES[$1]} name missing=() packages=() more
    for name in "${@:2}"; do
        [[ -v REAL_PROGRAM_PACKAGES[$name] ]] || die "there is no $name. The programs are: ${REAL_PROGRAM_NAMES[*]}"
        if [[ ! -e $root/unpacked/$name ]]; then
            read -ra more <<<"${REAL_PROGRAM_PACKAGES[$name]}"
            missing+=("$root/unpacked/$name")
            packages+=("${more[@]}")
        fi
    done
    ((${#missing[@]})) || return 0

    unpack_packages "$root.new" "$suite" arm64 "${packages[@]}"
    mkdir -p "$root/unpacked"
    cp -a --link --remove-destination "$root.new/." "$root"
    rm -rf "$root.new"
    # Debian 13's packages leave this link to the installer.
    [[ -e $root/lib ]] || ln -s usr/lib "$root/lib"
    touch "${missing[@]}"
}

# build_go RELEASE SOURCE OUTPUT
# Builds with the release's own Go, which is unpacked aside.
build_go() {
    local prefix=$REAL_PROGRAMS/go-$1 go
    if [[ ! -d $prefix ]]; then
        unpack_packages "$prefix.new" "${DEBIAN_SUITES[$1]}" "$(dpkg --print-architecture)" golang-go
        mv "$prefix.new" "$prefix"
    fi
    go=("$prefix"/usr/lib/go-1.*/bin/go)
    env -i GOROOT="${go[0]%/bin/go}" GOCACHE="$prefix/cache" GOPATH="$prefix/path" GOARCH=arm64 CGO_ENABLED=0 \
        "${go[0]}" build -o "$3" "$2"
}

# build_rust RELEASE SOURCE OUTPUT [OPTION...]
build_rust() (
    need_cross_rust
    rustc --edition 2021 -O --target "$CROSS_TARGET" -C linker=aarch64-linux-gnu-gcc \
        -C target-feature=+crt-static -o "$3" "$2" "${@:4}"
)

# build_musl RELEASE SOURCE OUTPUT [OPTION...]
build_musl() {
    local usr=$REAL_PROGRAMS/$1/usr
    local lib=$usr/lib/aarch64-linux-musl
    need_cross_gcc
    aarch64-linux-gnu-gcc -O2 -static -nostdinc -nostdlib -isystem "$usr/include/aarch64-linux-musl" -o "$3" \
        "$lib"/{crt1,crti}.o "$2" "${@:4}" -Wl,--start-group "$lib/libc.a" -lgcc -Wl,--end-group "$lib/crtn.o"
}

# build_c RELEASE SOURCE OUTPUT [OPTION...]
build_c() {
    need_cross_gcc
    aarch64-linux-gnu-gcc -O2 -g -pthread -o "$3" "$2" "${@:4}"
}

# need_real_programs RELEASE NAME...
# Puts these programs into the release's sysroot. The project's own are built into its usr/local/bin.
need_real_programs() {
    local name source output
    local -A sources=([go]=pipeline.go [rust]=index.rs [musl]=records.c [queue]=queue.c [ring]=ring.c)
    local -A builders=([queue]=c [ring]=c)
    [[ -v DEBIAN_SUITES[$1] ]] || die "the release of Debian must be 12 or 13, not $1"
    add_to_sysroot "$@"
    for name in "${@:2}"; do
        [[ -v sources[$name] ]] || continue
        source=tests/programs/real/${sources[$name]}
        output=$REAL_PROGRAMS/$1/usr/local/bin/$name-program
        if [[ $source -nt $output ]]; then
            mkdir -p "${output%/*}"
            "build_${builders[$name]:-$name}" "$1" "$source" "$output" || die "cannot build $source"
        fi
    done
}
