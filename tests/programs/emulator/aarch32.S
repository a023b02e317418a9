/*
 * Every way in which A32 and T32 code can write the pc, with IT blocks, exclusives, system calls and a signal. It needs
 * no C library, and exits with 0 unless something has gone astray. `astray` must never run.
 */
    .syntax unified
    .arch armv7-a
    .macro function name
    .balign 4
    .global \name
    .type \name, %function
\name:
    .endm
    .macro end name
    .size \name, . - \name
    .endm

    .text
    .thumb
function _start
    bl      thumb_branches
    bl      it_blocks
    blx     arm_branches
    blx     arm_arithmetic
    movs    r0, #3
    bl      recursion
    bl      atomics
    bl      system_calls
    bl      page_end
    .global finish
finish:
    movs    r0, #0
exit:
    movs    r7, #248
    svc     0
astray:
    movs    r0, #1
    b       exit
end _start

function thumb_leaf
    bx      lr
end thumb_leaf

function thumb_branches
    push    {r4, r8, lr}
    movs    r0, #0
    cbnz    r0, 9f
    cbz     r0, 1f
9:  b.w     astray
1:  bne.n   9b
    bne.w   astray
    beq.w   1f
    b       astray
1:  movs    r0, #1
    tbb     [pc, r0]
2:  .byte   (3f - 2b) / 2, (1f - 2b) / 2
3:  b       astray
1:  tbh     [pc, r0, lsl #1]
2:  .short  (3f - 2b) / 2, (1f - 2b) / 2
3:  b       astray
1:  ldr     r1, =1f
    mov     pc, r1
    b.n     astray
1:  movs    r1, #2
    add     pc, r1
    nop
    b.n     astray
    adr     r4, thumb_table
    ldr     pc, [r4, #4]
    udf     #2
t1: ldr     pc, [r4, r0, lsl #3]
    udf     #2
t2: adds    r4, #16
    ldr     pc, [r4, #-4]
    udf     #2
t3: ldr     pc, [r4], #8
    udf     #2
t4: ldmdb   r4, {r1, pc}
    udf     #2
t5: ldm     r4, {r1, pc}
    udf     #2
t6: ldr     pc, =t7 + 1
    udf     #2
t7: ldr     r1, =arm_leaf
    blx     r1
    bl      1f
    pop     {r4, r8, pc}
1:  push    {r1, lr}
    isb
    pop     {r1, pc}
    .ltorg
    .balign 4
thumb_table:
    .word   astray + 1, t1 + 1, t2 + 1, t3 + 1, t4 + 1, t5 + 1, astray + 1, t6 + 1
end thumb_branches

function it_blocks
    push    {lr}
    movs    r0, #0
    movs    r1, #0
    itete   ne
    addne   r1, #1
    addeq.w r1, r1, #2
    addne.w r1, r1, #4
    addeq   r1, #8
    /* The flags change inside the block. */
    itte    eq
    cmpeq   r1, #0
    addeq   r1, #16
    addne   r1, #32
    cmp     r1, #42
    it      ne
    bxne    r0
    it      ne
    blne    astray
    itt     eq
    addeq   r1, #1
    bleq    thumb_leaf
    ite     ne
    movne   r1, #0
    popeq   {pc}
    b       astray
end it_blocks

    .arm
function arm_leaf
    cmp     r0, r0
    bxne    r0
    moveq   pc, lr
end arm_leaf

function arm_branches
    push    {r4, lr}
    movs    r0, #1
    bleq    arm_leaf
    blne    arm_leaf
    blx     thumb_leaf
    ldr     r1, =thumb_leaf
    blx     r1
    adr     r4, arm_table
    ldr     pc, [r4, #4]
    udf     #2
a1: ldr     pc, [r4, r0, lsl #3]
    udf     #2
a2: add     r4, r4, #16
    ldr     pc, [r4, -r0, lsl #2]
    udf     #2
a3: ldr     pc, [r4], #4
    udf     #2
a4: ldmda   r4, {r1, pc}
    udf     #2
a5: ldmib   r4, {r1, pc}
    udf     #2
a6: add     r4, r4, #16
    ldmdb   r4, {r1, pc}
    udf     #2
a7: ldr     pc, [pc, #-4]
    .word   1f
1:  isb
    pop     {r4, pc}
    .ltorg
arm_table:
    .word   0, a1, a2, a3, a4, a5, 0, a6, a7
end arm_branches

/* Each of these skips an undefined instruction. */
    .macro skip instruction:vararg
    adr     r1, 1f
    \instruction
    udf     #1
1:
    .endm
function arm_arithmetic
    mov     r0, #0
    mvn     r2, #0
    mov     r3, #1
    cmp     r0, r0
    skip    add pc, pc, r0, lsl #2
    skip    and pc, r1, r2, ror #7
    skip    eor pc, r1, r2, lsr #32
    skip    bic pc, r1, r3, asr #32
    skip    orr pc, r0, r1
    skip    sub pc, r1, r3, lsr #1
    skip    rsb pc, r0, r1
    skip    adc pc, r1, r2, rrx
    skip    sbc pc, r1, #0
    skip    rsc pc, r0, r1
    skip    mov pc, r1
    /* An operation changes to T32 as BX does. */
    mvn     r1, lr
    mvn     pc, r1
end arm_arithmetic

function arm_increment
    ldrex   r1, [r0]
    add     r1, r1, #1
    strex   r2, r1, [r0]
    cmp     r2, #0
    bne     arm_increment
    bx      lr
end arm_increment

    .thumb
/* The last instruction returns to itself. */
function recursion
    push    {lr}
    subs    r0, #1
    it      ne
recursive_call:
    blne    recursion
    pop     {pc}
end recursion

function atomics
    push    {lr}
    ldr     r0, =counter
    blx     arm_increment
    /* A compare-and-swap whose store is conditional, and one that leaves before its store. */
1:  ldrex   r1, [r0]
    cmp     r1, #1
    itt     eq
    strexeq r2, r0, [r0]
    cmpeq   r2, #0
    bne     1b
    ldrexb  r1, [r0]
    cbz     r2, 1f
    strexb  r2, r1, [r0]
    b       astray
1:  pop     {pc}
    .ltorg
end atomics

function on_signal
    ldr     r1, =handled
    strb    r0, [r1]
    bx      lr
    .ltorg
end on_signal

function restorer
    mov.w   r7, #119
    svc     0
end restorer

function system_calls
    push    {r7, lr}
    /* set_tls, which is private to Arm. */
    movs    r0, #0x40
    ldr     r7, =0xf0005
    svc     0
    /* rt_sigaction, getpid and kill. */
    movs    r0, #10
    ldr     r1, =action
    movs    r2, #0
    movs    r3, #8
    movs    r7, #174
    svc     0
    movs    r7, #20
    it      eq
    svceq   0
    svc     0
    movs    r1, #10
    movs    r7, #37
    svc     0
    ldr     r1, =handled
    ldrb    r1, [r1]
    cmp     r1, #10
    bne     astray
    pop     {r7, pc}
    .ltorg
end system_calls

/* A narrow instruction, and then a wide one that lies across two pages. */
    .balign 4096
    .skip   4092
function page_end
    movs    r0, #0
    add.w   r0, r0, #1
    bx      lr
    /* OpenCSD reads four bytes for any instruction. */
    nop
end page_end

    .data
counter:
    .word   0
    .global handled
handled:
    .word   0
/* With SA_RESTORER. */
action:
    .word   on_signal, 0x04000000, restorer, 0, 0
