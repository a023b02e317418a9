/* The tests stop each program here, once its work is done. */
static volatile long outcome;

#ifdef __cplusplus
extern "C"
#endif
__attribute__((noipa)) void finish(long result) {
    outcome = result;
}
