// Usage: hypervisor [stay]
// Calls before, runs a KVM guest, destroys it and calls after. The guest runs at EL0, at the address of decoy, which
// the host never calls. With "stay", the program says so once the guest has run, and keeps it until it is killed.

#include <err.h>
#include <fcntl.h>
#include <linux/kvm.h>
#include <stddef.h>
#include <stdio.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <unistd.h>

#define NOIPA __attribute__((noipa))
#define PAGE_SIZE 4096
#define CORE_REGISTER(field) (KVM_REG_ARM64 | KVM_REG_SIZE_U64 | KVM_REG_ARM_CORE | KVM_REG_ARM_CORE_REG(regs.field))

enum { EL0_WITHOUT_INTERRUPTS = 0x3c0 };

NOIPA void before(void) {}
NOIPA void inside(void) {}
NOIPA void after(void) {}

// The guest has other code at this address, with its branch in the same place.
NOIPA __attribute__((aligned(PAGE_SIZE))) void decoy(void)
{
    __asm__ volatile("nop\n b 1f\n 1: nop\n nop");
}

// These are `mov x0, #0`, a branch to the next instruction, and `str x0, [x0]`, which leaves the guest.
static const unsigned GUEST_CODE[] = {0xd2800000, 0x14000001, 0xf9000000};

static int request(int file, unsigned long what, void *argument)
{
    int result = ioctl(file, what, argument);
    if (result < 0)
        err(1, "ioctl %#lx", what);
    return result;
}

static void set_register(int cpu, unsigned long id, unsigned long value)
{
    request(cpu, KVM_SET_ONE_REG, &(struct kvm_one_reg){id, (unsigned long)&value});
}

static void run_guest(int stays)
{
    int kvm = open("/dev/kvm", O_RDWR), machine = request(kvm, KVM_CREATE_VM, 0);
    int cpu = request(machine, KVM_CREATE_VCPU, 0);
    struct kvm_run *run = mmap(NULL, sizeof *run, PROT_READ | PROT_WRITE, MAP_SHARED, cpu, 0);
    void *memory = mmap(NULL, PAGE_SIZE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    struct kvm_userspace_memory_region region = {0, 0, (unsigned long)decoy, PAGE_SIZE, (unsigned long)memory};
    struct kvm_vcpu_init model;

    memcpy(memory, GUEST_CODE, sizeof GUEST_CODE);
    request(machine, KVM_SET_USER_MEMORY_REGION, &region);
    request(machine, KVM_ARM_PREFERRED_TARGET, &model);
    request(cpu, KVM_ARM_VCPU_INIT, &model);
    set_register(cpu, CORE_REGISTER(pc), (unsigned long)decoy);
    set_register(cpu, CORE_REGISTER(pstate), EL0_WITHOUT_INTERRUPTS);
    request(cpu, KVM_RUN, 0);
    if (run->exit_reason != KVM_EXIT_MMIO)
        errx(1, "the guest left for reason %u", run->exit_reason);
    inside();
    if (stays) {
        dprintf(1, "staying\n");
        pause();
    }
    munmap(run, sizeof *run);
    close(cpu);
    close(machine);
    close(kvm);
}

int main(int count, char **arguments)
{
    before();
    run_guest(count > 1 && !strcmp(arguments[1], "stay"));
    after();
}
