#!/bin/sh
# Usage: on-board.sh start|attach 'RECORD OPTIONS' PORT PROGRAM ARGUMENTS...
# Runs on the virtual board, in the directory that is to be the program's root. It writes run.etmdb there, and exits
# with the program's status. A program with a PORT other than 0 is a server, which runs until there is a file `served`.
how=$1 options=$2 port=$3
shift 3
mkdir -p dev proc sys
for directory in dev proc sys; do
    mount --bind /$directory $directory
done
name=$(basename "$1" | cut -c 1-15)
set -- "$(which chroot)" "$PWD" "$@"
etmdb=$(which etmdb)

if [ "$port" != 0 ]; then
    (
        until netstat -ltn | grep -q ":$port "; do sleep 0.2; done
        touch listening
        until [ -e served ]; do sleep 0.2; done
        kill "$(pidof "$name")"
    ) &
fi

# shellcheck disable=SC2086 # The options are several words.
if [ "$how" = start ]; then
    env -i HOME=/ GOMAXPROCS=2 "$etmdb" record $options -o run.etmdb -- "$@" >/tmp/output
else
    env -i HOME=/ GOMAXPROCS=2 "$@" >/tmp/output &
    program=$!
    # The field is the time that it has computed for, in hundredths of a second.
    while read -r _ _ _ _ _ _ _ _ _ _ _ _ _ time _ </proc/$program/stat && [ "$time" -lt 5 ]; do :; done
    # Untraced, it would be done before etmdb had started. A process that is being debugged ignores this stop.
    kill -STOP $program
    "$etmdb" record $options -o run.etmdb --pid $program
    wait $program
fi
