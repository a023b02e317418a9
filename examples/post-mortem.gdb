# A post-mortem with nobody at the keyboard: the crash, the backtrace just before it, and the calls that led there.
#
#     gdb-multiarch -batch -x gdb/etmdb.py -ex 'target remote | etmdb replay --stdio crash.etmdb' \
#         -x examples/post-mortem.gdb
#
# GDB exits with 1 if a command fails.

echo \n== The recording\n
info record

echo \n== Each thread at the end\n
thread apply all backtrace 10

# After a wild jump or a smashed stack, the last instruction that ran still has all of its callers.
echo \n== One instruction earlier\n
reverse-stepi
backtrace
x/i $pc

echo \n== The last calls\n
set record function-call-history-size 20
record function-call-history /cil
