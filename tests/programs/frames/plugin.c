/* A library, which the tests also strip. */
__attribute__((noipa)) static int hidden(int (*callback)(int), int n) { return callback(n) + 1; }

int plugin_entry(int (*callback)(int), int n)
{
    return hidden(callback, n) * 2;
}
