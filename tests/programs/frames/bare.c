/* Built with no debug information and no unwind tables. */
__attribute__((noipa)) int bare_leaf(int n) { return n + 2; }

__attribute__((noipa)) int without_tables(int (*callback)(int), int n)
{
    return callback(bare_leaf(n)) + 1;
}
