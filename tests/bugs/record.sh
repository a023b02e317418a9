#!/bin/sh
# Usage: record.sh ETMDB DIR NAME...
# Records each program beside DIR, with default options, as DIR/NAME.etmdb. A program that is about to hang makes a
# file named `hanging`, and its history is then saved with SIGUSR2. Each gets two minutes.
etmdb=$(command -v "$1")
cd "$2" || exit
shift 2
for name; do
    rm -f "$name.etmdb" hanging
    env -i PATH="$PATH" HOME="$HOME" "$etmdb" record -o "$name.etmdb" -- "../$name" >"$name.log" 2>&1 </dev/null &
    tenths=0
    while kill -0 $! 2>/dev/null; do
        sleep 0.1
        if [ -e hanging ]; then
            rm hanging
            sleep 1
            kill -USR2 $!
            # The end of the program would replace that recording.
            until grep -q Saved "$name.log" || ! kill -0 $!; do sleep 0.1; done
            mv "$name.etmdb" hang.etmdb
        elif [ $((tenths += 1)) -gt 1200 ]; then
            kill -KILL $!
        fi
    done
    wait
    [ ! -e hang.etmdb ] || mv hang.etmdb "$name.etmdb"
done
