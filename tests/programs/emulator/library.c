/* Built twice for loader.c, with different code at the same addresses. */
#ifdef SECOND
int second_work(int n) {
    int product = 1;
    while (n)
        product *= n--;
    return product;
}

int entry(int n) {
    return second_work(n + 3);
}
#else
int first_work(int n) {
    return n + 1;
}

int entry(int n) {
    return n ? first_work(n) : 0;
}
#endif
