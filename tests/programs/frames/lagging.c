/* Functions whose unwind tables leave out their epilogues, as those of Clang 14 do, and one that has no table. */

long leaf(long value) {
    return value + 1;
}

long by_sp(long), by_x29(long), untabled(long);

#ifdef __aarch64__
/* Each has a frame of 48 bytes, and keeps x19 in it. In their own section, they have no source lines. */
#define FUNCTION(name, start, rules, end)                                                                              \
    asm(".pushsection .text.lagging, \"ax\"\n.type " #name ", %function\n" #name ":\n" start "\n"                      \
        "sub sp, sp, #48\nstp x29, x30, [sp, #32]\nstr x19, [sp, #16]\nadd x29, sp, #32\n" rules "\n"                  \
        "mov x19, #99\nbl leaf\nldr x19, [sp, #16]\nldp x29, x30, [sp, #32]\nadd sp, sp, #48\nret\n" end "\n"          \
        ".size " #name ", . - " #name "\n.popsection")
#define SLOTS "\n.cfi_offset 29, -16\n.cfi_offset 30, -8\n.cfi_offset 19, -32"

FUNCTION(by_sp, ".cfi_startproc", ".cfi_def_cfa_offset 48" SLOTS, ".cfi_endproc");
FUNCTION(by_x29, ".cfi_startproc", ".cfi_def_cfa 29, 16" SLOTS, ".cfi_endproc");
FUNCTION(untabled, "", "", "");
#else
#define FUNCTION(name)                                                                                                 \
    asm(".text\n.syntax unified\n.thumb\n.thumb_func\n.type " #name ", %function\n" #name ":\n"                        \
        "push {r4, lr}\nsub sp, #40\nbl leaf\nadd sp, #40\nadds r0, #0\nmovs r1, #0\npop {r4, pc}\n"                   \
        ".size " #name ", . - " #name)

FUNCTION(by_sp);
FUNCTION(by_x29);
FUNCTION(untabled);
#endif

void done(void) {}

int main(void) {
    long sum = by_sp(1);
    sum += by_x29(2);
    sum += untabled(3);
    done();
    return sum;
}
