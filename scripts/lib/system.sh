# shellcheck shell=bash
# Messages, and packages of the host's own system. `etmdb install-qemu` carries this file, debian.sh and qemu.sh, so
# those three use nothing else of the checkout.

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

# Runs `apt-get update`, once in a script.
update_package_lists() {
    [[ -z ${lists_are_updated:-} ]] || return 0
    lists_are_updated=yes
    # One unreachable third-party source fails the update without affecting our packages.
    as_root apt-get -qq update >&2 || say "apt-get update failed; trying with the package lists at hand"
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
    update_package_lists
    as_root env DEBIAN_FRONTEND=noninteractive apt-get -qq -o DPkg::Lock::Timeout=300 \
        install -y --no-install-recommends "${missing[@]}" >/dev/null || die "cannot install ${missing[*]}"
}
