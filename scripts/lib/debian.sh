# shellcheck shell=bash
# Debian's packages for another release or architecture than the host's, unpacked aside.

is_debian() {
    grep -qx 'ID=debian' /etc/os-release
}

# The address of the host's own apt source with the given Release label, if it has one.
host_mirror() {
    # shellcheck disable=SC2016 # apt expands this, not the shell.
    apt-get indextargets --format '$(REPO_URI)' "Label: $1" | sed -n 1p
}

# The address of a Debian mirror: the user's, or the host's own, or the one that debootstrap knows, as on Ubuntu.
debian_mirror() {
    local mirror=${ETMDB_DEBIAN_MIRROR:-$(host_mirror Debian)}
    if [[ -z $mirror ]] && is_debian; then
        update_package_lists
        mirror=$(host_mirror Debian)
    fi
    if [[ -z $mirror ]]; then
        need_packages debootstrap
        mirror=$(sed -n 's/^DEF_MIRROR="\(.*debian\)"$/\1/p' /usr/sbin/debootstrap)
    fi
    [[ $mirror ]] || die "set ETMDB_DEBIAN_MIRROR to a Debian mirror's address, such as http://MIRROR/debian"
    echo "${mirror%/}"
}

# private_apt apt-get|apt-cache ARGUMENT...
private_apt() {
    "$1" -c "$APT/apt.conf" "${@:2}"
}

# set_up_apt DIRECTORY SUITE ARCHITECTURE...
# Makes a private apt that needs no root and leaves the host's package state alone, and sets APT to its directory.
# SUITE is a release, or a release's backports.
set_up_apt() {
    local suite=$2 architectures=("${@:3}") mirror security release=${2%-backports}
    local keyring=${ETMDB_DEBIAN_KEYRING:-/usr/share/keyrings/debian-archive-keyring.gpg}
    [[ -e $keyring ]] || need_packages debian-archive-keyring
    mirror=$(debian_mirror) || exit
    security=${ETMDB_DEBIAN_SECURITY_MIRROR:-$(host_mirror Debian-Security)}

    APT=$1
    mkdir -p "$APT"/{lists,archives}/partial "$APT/empty"
    : >"$APT/status"
    cat >"$APT/sources.list" <<EOT
deb [signed-by=$keyring] $mirror $release main
deb [signed-by=$keyring] ${security:-$mirror-security} $release-security main
EOT
    [[ $suite == "$release" ]] || echo "deb [signed-by=$keyring] $mirror $suite main" >>"$APT/sources.list"
    # The host's apt.conf.d still applies, for its proxy settings; its hooks must not.
    cat >"$APT/apt.conf" <<EOT
Dir::State "$APT";
Dir::State::status "$APT/status";
Dir::Cache "$APT";
Dir::Etc::SourceList "$APT/sources.list";
Dir::Etc::SourceParts "$APT/empty";
Dir::Etc::Preferences "$APT/empty/preferences";
Dir::Etc::PreferencesParts "$APT/empty";
APT::Architecture "${architectures[0]}";
#clear APT::Architectures;
APT::Architectures { $(printf '"%s"; ' "${architectures[@]}")};
APT::Install-Recommends "false";
APT::Sandbox::User "$(id -un)";
Acquire::Languages "none";
Acquire::IndexTargets::deb::DEP-11::DefaultEnabled "false";
#clear APT::Update::Pre-Invoke;
#clear APT::Update::Post-Invoke;
#clear APT::Update::Post-Invoke-Success;
#clear APT::Install::Pre-Invoke;
#clear APT::Install::Post-Invoke-Success;
EOT
    private_apt apt-get -qq --error-on=any update >&2 || die "cannot read the package lists of Debian $suite from $mirror"
}

# unpack DIRECTORY DEB...
unpack() {
    local directory=$1 deb
    shift
    mkdir -p "$directory"
    for deb; do
        dpkg-deb -x "$deb" "$directory"
    done
}

# unpack_packages DIRECTORY SUITE ARCHITECTURE PACKAGE...
# Makes DIRECTORY afresh, with the files of the packages and of all that they depend on.
unpack_packages() {
    local directory=$1 suite=$2 architecture=$3
    shift 3
    say "unpacking $* from Debian $suite"
    rm -rf "$directory"
    set_up_apt "$directory/apt" "$suite" "$architecture"
    private_apt apt-get -qq -y install --download-only "$@" >/dev/null || die "cannot download $*"
    unpack "$directory" "$APT"/archives/*.deb
    rm -rf "$APT"
}

# write_launcher PREFIX PROGRAM [ARGUMENT...]
# Makes PREFIX/bin/PROGRAM, which runs that program of PREFIX/root with its own release's loader, libraries and Python.
# It is always given the ARGUMENTs, in which $root stands for that root directory.
write_launcher() {
    local prefix=$1 program=$2
    mkdir -p "$prefix/bin"
    # --library-path, unlike LD_LIBRARY_PATH, does not reach the programs that it starts.
    cat >"$prefix/bin/$program" <<EOT
#!/bin/bash
root=\${0%/bin/*}/root
triple=$(uname -m)-linux-gnu
shopt -s nullglob
loaders=("\$root"{,/usr}/lib/\$triple/ld-linux-*.so.?)
PYTHONHOME=\$root/usr exec "\${loaders[0]}" --library-path "\$root/lib/\$triple:\$root/usr/lib/\$triple" \\
    "\$root/usr/bin/$program" ${*:3} "\$@"
EOT
    chmod +x "$prefix/bin/$program"
}

# unpack_program PREFIX SUITE PACKAGE PROGRAM [ARGUMENT...]
# Unpacks the package and writes the program's launcher, unless PREFIX/bin/PROGRAM is there.
unpack_program() {
    local prefix=$1 new=$1.new
    [[ ! -x $prefix/bin/$4 ]] || return 0
    unpack_packages "$new/root" "$2" "$(dpkg --print-architecture)" "$3"
    write_launcher "$new" "${@:4}"
    rm -rf "$prefix"
    mv "$new" "$prefix"
}
