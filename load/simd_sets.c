/* simd_sets.c: chooses the copy of cpu.c that suits this CPU.
 *
 * The Makefile compiles cpu.c once for each instruction set. A copy would crash on a CPU that lacks its set,
 * so this file, which is compiled for the oldest, asks the CPU first. `make ARCH=...` makes only one copy. */
#include <stdlib.h>
#include <strings.h>

#include "core.h"

typedef struct {
    const CpuKernels *kernels;
    bool can_run;
    bool is_slower;  // here, than the next that can run
} SimdSet;

enum { MOST_SETS = 8 };

// ---- The sets, with the best first. An empty one ends the list ----

#if !defined(EVERY_SIMD_SET)
extern const CpuKernels cpu_kernels;

static void list_sets(SimdSet *sets) { sets[0] = (SimdSet){.kernels = &cpu_kernels, .can_run = true}; }

#elif defined(__x86_64__)
#include <cpuid.h>
extern const CpuKernels cpu_avx512_bf16, cpu_avx512_vnni, cpu_avx512, cpu_avx_vnni, cpu_avx2_amd, cpu_avx2,
    cpu_plain;

// It also asks whether the system saves such registers.
#define HAS(feature) __builtin_cpu_supports(feature)

static void list_sets(SimdSet *sets) {
    // Not every compiler has names for F16C and AVX-VNNI, so those are read from the CPU's own list.
    unsigned a, b, c, d;
    const bool f16c = __get_cpuid(1, &a, &b, &c, &d) && (c & bit_F16C);
    const bool avx_vnni = __get_cpuid_count(7, 1, &a, &b, &c, &d) && (a & 1 << 4);

    __builtin_cpu_init();
    const bool avx2 = HAS("avx2") && HAS("fma") && f16c && HAS("bmi") && HAS("bmi2");
    const bool avx512 = avx2 && HAS("avx512f") && HAS("avx512bw") && HAS("avx512dq") && HAS("avx512vl");
    const bool vnni = avx512 && HAS("avx512vnni");
    const bool bf16 = vnni && HAS("avx512vbmi") && HAS("avx512bf16");
    const bool is_amd = __builtin_cpu_is("amd");

    // Intel's cores have the BF16 product, but are reported to do no more work with it than in float32.
    sets[0] = (SimdSet){.kernels = &cpu_avx512_bf16, .can_run = bf16, .is_slower = !is_amd};
    sets[1] = (SimdSet){.kernels = &cpu_avx512_vnni, .can_run = vnni};
    sets[2] = (SimdSet){.kernels = &cpu_avx512, .can_run = avx512};
    sets[3] = (SimdSet){.kernels = &cpu_avx_vnni, .can_run = avx2 && avx_vnni};
    sets[4] = (SimdSet){.kernels = &cpu_avx2_amd, .can_run = avx2, .is_slower = !is_amd};
    sets[5] = (SimdSet){.kernels = &cpu_avx2, .can_run = avx2};
    sets[6] = (SimdSet){.kernels = &cpu_plain, .can_run = true};
}

#else
// An Arm CPU tells its features only to the system, so that is whom to ask.
#ifdef __APPLE__
#include "lib/threads.h"
static bool has_dot(void) { return system_number("hw.optional.arm.FEAT_DotProd"); }
static bool has_i8mm(void) { return system_number("hw.optional.arm.FEAT_I8MM"); }
#else
#include <sys/auxv.h>
static bool has_dot(void) { return getauxval(AT_HWCAP) & HWCAP_ASIMDDP; }
static bool has_i8mm(void) { return getauxval(AT_HWCAP2) & HWCAP2_I8MM; }
#endif
extern const CpuKernels cpu_neon_i8mm, cpu_neon_dot, cpu_neon;

static void list_sets(SimdSet *sets) {
    const bool dot = has_dot();
    const bool i8mm = dot && has_i8mm();
    sets[0] = (SimdSet){.kernels = &cpu_neon_i8mm, .can_run = i8mm};
    sets[1] = (SimdSet){.kernels = &cpu_neon_dot, .can_run = dot};
    sets[2] = (SimdSet){.kernels = &cpu_neon, .can_run = true};
}
#endif

// ---- Choosing ----

// The last set runs anywhere.
static const CpuKernels *find_best(bool may_round) {
    SimdSet sets[MOST_SETS] = {0};
    list_sets(sets);

    const SimdSet *set = sets;
    for (; set[1].kernels; set++) {
        const bool is_allowed = may_round || !set->kernels->rounds_inputs;
        if (set->can_run && !set->is_slower && is_allowed) break;
    }
    return set->kernels;
}

static const CpuKernels *find_named(const char *name, Error *error) {
    SimdSet sets[MOST_SETS] = {0};
    list_sets(sets);

    const SimdSet *named = NULL;
    for (const SimdSet *set = sets; set->kernels; set++)
        if (!strcasecmp(set->kernels->name, name)) named = set;
    if (named && named->can_run) return named->kernels;

    // Say why not, and what would do.
    Text choices = {0};
    for (const SimdSet *set = sets; set->kernels; set++)
        if (set->can_run) text_printf(&choices, "%s, ", set->kernels->name);
    if (named) {
        error_set(error, "this CPU lacks %s. PONDER_SIMD may be %sor exact", named->kernels->name,
                  choices.data);
    } else {
        error_set(error, "this build has no set \"%.40s\". PONDER_SIMD may be %sor exact", name,
                  choices.data);
    }
    text_free(&choices);
    return NULL;
}

const CpuKernels *cpu_choose_exact(void) { return find_best(false); }

const CpuKernels *cpu_choose(Error *error) {
    const char *wanted = getenv("PONDER_SIMD");
    if (!wanted || !*wanted) return find_best(true);
    return strcasecmp(wanted, "exact") ? find_named(wanted, error) : cpu_choose_exact();
}
