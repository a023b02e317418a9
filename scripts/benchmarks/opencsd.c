/* Has OpenCSD count the instructions of one source, and prints the seconds that took and the count.
 *
 *   opencsd DECODER frames|raw TRACE PASSES [REGISTER=VALUE | ADDRESS:IMAGE]...
 *
 * The files are read before the clock starts, and the code is served from memory, which is OpenCSD's fastest set-up.
 */
#include <opencsd/c_api/opencsd_c_api.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <time.h>

static unsigned long long instructions;
static char **settings;

static ocsd_datapath_resp_t count(const void *context, ocsd_trc_index_t index, uint8_t id,
                                  const ocsd_generic_trace_elem *element) {
    (void)context, (void)index, (void)id;
    instructions += element->elem_type == OCSD_GEN_TRC_ELEM_INSTR_RANGE ? element->num_instr_range : 0;
    return OCSD_RESP_CONT;
}

static void fail(const char *what) {
    fprintf(stderr, "cannot use %s\n", what);
    exit(1);
}

static uint8_t *contents(const char *path, uint32_t *size) {
    struct stat status;
    FILE *file = fopen(path, "rb");
    if (!file || fstat(fileno(file), &status))
        fail(path);
    uint8_t *bytes = malloc(*size = status.st_size);
    if (!bytes || fread(bytes, 1, *size, file) != *size || fclose(file))
        fail(path);
    return bytes;
}

/* Zero if it is not given. */
static uint32_t reg(const char *name) {
    size_t length = strlen(name);
    for (char **setting = settings; *setting; setting++)
        if (!strncmp(*setting, name, length) && (*setting)[length] == '=')
            return strtoul(*setting + length + 1, NULL, 0);
    return 0;
}

static void add_decoder(dcd_tree_handle_t tree, const char *name) {
#define V8                                                                                                 \
    .reg_idr0 = reg("trcidr0"), .reg_idr1 = reg("trcidr1"), .reg_idr2 = reg("trcidr2"),                    \
    .reg_idr8 = reg("trcidr8"), .reg_configr = reg("trcconfigr"), .reg_traceidr = reg("trctraceidr"),      \
    .core_prof = profile_CortexA
#define V7                                                                                                 \
    .reg_idr = reg("etmidr"), .reg_ctrl = reg("etmcr"), .reg_ccer = reg("etmccer"),                        \
    .reg_trc_id = reg("etmtraceidr"), .arch_ver = ARCH_V7, .core_prof = profile_CortexA
    ocsd_etmv4_cfg etm4 = {V8, .arch_ver = ARCH_V8};
    ocsd_ete_cfg ete = {V8, .arch_ver = ARCH_AA64, .reg_devarch = reg("trcdevarch")};
    ocsd_etmv3_cfg etm3 = {V7};
    ocsd_ptm_cfg ptm = {V7};
    const void *config = !strcmp(name, "ETE")     ? (void *)&ete
                         : !strcmp(name, "ETMV3") ? (void *)&etm3
                         : !strcmp(name, "PTM")   ? (void *)&ptm
                                                  : (void *)&etm4;
    uint8_t id;
    if (ocsd_dt_create_decoder(tree, name, OCSD_CREATE_FLG_FULL_DECODER, config, &id) != OCSD_OK)
        fail(name);
}

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

int main(int argc, char **argv) {
    if (argc < 5)
        fail("so few arguments");
    settings = argv + 5;
    dcd_tree_handle_t tree = strcmp(argv[2], "raw")
                                 ? ocsd_create_dcd_tree(OCSD_TRC_SRC_FRAME_FORMATTED, OCSD_DFRMTR_FRAME_MEM_ALIGN)
                                 : ocsd_create_dcd_tree(OCSD_TRC_SRC_SINGLE, 0);
    add_decoder(tree, argv[1]);
    ocsd_dt_set_gen_elem_outfn(tree, count, NULL);
    uint32_t size;
    for (char **setting = settings; *setting; setting++) {
        char *rest;
        uint64_t address = strtoull(*setting, &rest, 0);
        uint8_t *image = *rest == ':' ? contents(rest + 1, &size) : NULL;
        if (image && ocsd_dt_add_buffer_mem_acc(tree, address, OCSD_MEM_SPACE_ANY, image, size) != OCSD_OK)
            fail(*setting);
    }

    uint8_t *trace = contents(argv[3], &size);
    double start = now();
    for (int pass = atoi(argv[4]); pass > 0; pass--) {
        for (uint32_t done = 0, used; done < size; done += used)
            if (OCSD_DATA_RESP_IS_FATAL(ocsd_dt_process_data(tree, OCSD_OP_DATA, done, size - done, trace + done, &used)))
                fail(argv[3]);
        ocsd_dt_process_data(tree, OCSD_OP_EOT, 0, 0, NULL, NULL);
        ocsd_dt_process_data(tree, OCSD_OP_RESET, 0, 0, NULL, NULL);
    }
    printf("%f %llu\n", now() - start, instructions);
}
