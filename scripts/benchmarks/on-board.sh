#!/bin/sh
# The half of scripts/bench-board that runs on the board, in a directory with the subject and with strace's root.
set -eu
UPDATES=20 CALLS=2000 HISTORY_MIB=160
cp subject /tmp
cp -a root /tmp
cd /tmp
libraries=root/lib/aarch64-linux-gnu
strace="$libraries/ld-linux-aarch64.so.1 --library-path $libraries:root/usr/lib/aarch64-linux-gnu root/usr/bin/strace"

# Prints the median of the seconds that a command reports in three runs.
median() {
    for _ in 1 2 3; do
        "$@" 2>log || { cat log >&2 && exit 1; }
    done | sort -n | sed -n 2p
}

record() {
    etmdb record --no-core -o run.etmdb "$@"
}

off=$(median record --values off ./subject heap $UPDATES)
on=$(median record ./subject heap $UPDATES)
awk "BEGIN { printf \"| Computing, with a 100 MiB heap | %.2f s with values, %.2f s without | %.2f times |\n\", $on, $off, $on / $off }"

off=$(median record --values off ./subject calls $CALLS)
on=$(median record ./subject calls $CALLS)
# shellcheck disable=SC2086 # The command is several words.
theirs=$(median $strace -f -o /dev/null ./subject calls $CALLS)
awk "BEGIN { unit = 1e6 / $CALLS; printf \"| A system call | %.0f µs with values, %.0f without, %.0f under strace | %.2f times strace's |\n\",
    $on * unit, $off * unit, $theirs * unit, $on / $theirs }"

etmdb record --history-size ${HISTORY_MIB}M -o run.etmdb ./subject heap $UPDATES >log 2>&1 &
peak=0
while processes=$(pidof etmdb); do
    now=$(for pid in $processes; do cat "/proc/$pid/status" || true; done 2>/dev/null | awk '/^VmHWM/ { sum += $2 } END { print sum + 0 }')
    peak=$((now > peak ? now : peak))
    sleep 0.05
done
wait $!
echo "| etmdb's peak memory, with that heap | $((peak / 1024)) MiB | with history-size=${HISTORY_MIB}M |"
