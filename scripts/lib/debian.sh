# shellcheck shell=bash
# Sourced after deps.sh. Debian's packages for another release or architecture than the host's, unpacked aside.

# The address of the host's own apt source with the given Release label, if it has one.
host_mirror() {
    # shellcheck disable=SC2016 # apt expands this, not the shell.
    apt-get indextargets --format '$(REPO_URI)' "Label: $1" | sed -n 1p
}

# private_apt apt-get|apt-cache ARGUMENT...
private_apt() {
    "$1" -c "$APT/apt.conf" "${@:2}"
}

# set_up_apt DIRECTORY SUITE ARCHITECTURE...
# A private apt that needs no root and leaves the host's package state alone. Sets APT to its directory.
set_up_apt() {
    local suite=$2 architectures=("${@:3}")
    local mirror=${ETMDB_DEBIAN_MIRROR:-$(host_mirror Debian)}
    local security=${ETMDB_DEBIAN_SECURITY_MIRROR:-$(host_mirror Debian-Security)}
    local keyring=${ETMDB_DEBIAN_KEYRING:-/usr/share/keyrings/debian-archive-keyring.gpg}
    [[ $mirror ]] || die "this host's apt has no Debian source (or 'apt-get update' has not run)." \
        "Set ETMDB_DEBIAN_MIRROR to a Debian mirror's address, such as http://MIRROR/debian."
    security=${security:-${mirror%/}-security}

    APT=$1
    mkdir -p "$APT"/{lists,archives}/partial "$APT/empty"
    : >"$APT/status"
    cat >"$APT/sources.list" <<EOT
deb [signed-by=$keyring] $mirror $suite main
deb [signed-by=$keyring] $security $suite-security main
EOT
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
    private_apt apt-get -qq --error-on=any update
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
