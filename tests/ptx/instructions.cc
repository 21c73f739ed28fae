/* instructions.cc: what each instruction of PTX does. The table in part 5 is the place to start.
 *
 *   1. Threads    2. Arithmetic    3. Memory    4. Warps    5. The table    6. Decoding and running
 *
 * As in the manual, an instruction's result is d, and its other operands are a, b and c. */
#include <cfenv>
#include <regex>

#include "tests/cuda/emulator.h"
#include "tests/ptx/ptx.h"

namespace ptx {

// ---- 1. Threads -------------------------------------------------------------

enum { D, A, B, C, E };  // the places of the operands. bfi has a fifth

template <class To, class From>
static To same_bits(From from) {
    To to;
    memcpy(&to, &from, sizeof to);
    return to;
}

// The low bits of x that a type has, as 64 bits of the same value.
static uint64_t extend(uint64_t x, Type type) {
    int unused = 64 - type.bits;
    return type.is_signed ? (uint64_t)((int64_t)(x << unused) >> unused) : x << unused >> unused;
}

// A register has 64 bits. Those above its type's may hold anything, so whoever reads it cuts them off.
struct Thread {
    const Launch &launch;
    std::vector<uint64_t> registers;
    Instruction *now, *next;  // `next` is null once it has returned

    int n_operands() const { return (int)now->operands.size(); }
    void require(bool holds, const char *otherwise) const {
        if (!holds) stop(BROKE_A_RULE, now->line, otherwise);
    }

    uint64_t bits(int i) const { return registers[now->operands[i].reg] + now->operands[i].constant; }
    uint32_t word(int i) const { return (uint32_t)bits(i); }
    bool truth(int i) const { return bits(i) & 1; }
    float real(int i) const { return same_bits<float>(word(i)); }
    uint64_t integer(int i) const { return extend(bits(i), now->source_type); }
    int64_t signed_integer(int i) const { return (int64_t)integer(i); }

    void set(int i, uint64_t value) { registers[now->operands[i].reg] = value; }
    void set_real(int i, float value) { set(i, same_bits<uint32_t>(value)); }
};

// ---- 2. Arithmetic ----------------------------------------------------------

// mov also joins the parts of a {vector} into one register, or splits one. The first part is the lowest.
static void move(Thread &t) {
    int n_results = t.now->n_results;
    int n_sources = t.n_operands() - n_results;
    Type source_part = {t.now->type.bits / n_sources, false};

    uint64_t whole = 0;
    for (int i = 0; i < n_sources; i++)
        whole |= extend(t.bits(n_results + i), source_part) << i * source_part.bits;
    for (int i = 0; i < n_results; i++) t.set(i, whole >> i * t.now->type.bits / n_results);
}

// setp has a test for each set of these outcomes. Only a NaN makes two numbers unordered.
enum { LESS = 1, EQUAL = 2, GREATER = 4, UNORDERED = 8 };

template <class Number>
static int order_of(Number a, Number b) {
    if (a < b) return LESS;
    if (a > b) return GREATER;
    return a == b ? EQUAL : UNORDERED;
}

static int order_of_integers(const Thread &t) {
    if (t.now->type.is_signed) return order_of(t.signed_integer(A), t.signed_integer(B));
    return order_of(t.integer(A), t.integer(B));
}

template <int OUTCOMES>
static void compare_integers(Thread &t) {
    t.set(D, (order_of_integers(t) & OUTCOMES) != 0);
}

template <int OUTCOMES>
static void compare_reals(Thread &t) {
    t.set(D, (order_of(t.real(A), t.real(B)) & OUTCOMES) != 0);
}

// On a card a division by zero is no fault, and gives any number.
static uint64_t quotient(const Thread &t) {
    if (t.integer(B) == 0) return ~0ull;
    return t.now->type.is_signed ? t.signed_integer(A) / t.signed_integer(B) : t.integer(A) / t.integer(B);
}

// A shift by more bits than there are shifts them all out.
static void shift_left(Thread &t) { t.set(D, t.word(B) < 64 ? t.bits(A) << t.word(B) : 0); }

static void shift_right(Thread &t) {
    if (t.now->type.is_signed) {
        t.set(D, t.signed_integer(A) >> std::min(t.word(B), 63u));
    } else {
        t.set(D, t.word(B) < 64 ? t.integer(A) >> t.word(B) : 0);
    }
}

// shf.l.wrap d, a, b, c: b and a make 64 bits, with b on top. d is their top half after a shift by c.
static void funnel_shift_left(Thread &t) {
    uint64_t both = (uint64_t)t.word(B) << 32 | t.word(A);
    t.set(D, both << t.word(C) % 32 >> 32);
}

static uint64_t ones(unsigned n) { return n < 64 ? (1ull << n) - 1 : ~0ull; }

// bfi: b, with the low e bits of a put in from bit c on.
static void insert_field(Thread &t) {
    uint64_t field = ones(t.word(E)) << t.word(C);
    t.set(D, (t.bits(B) & ~field) | (t.bits(A) << t.word(C) & field));
}

// prmt: each four bits of c pick one of the eight bytes of a and b. Their top bit asks for just its sign.
static void permute_bytes(Thread &t) {
    uint64_t bytes = (uint64_t)t.word(B) << 32 | t.word(A);
    uint32_t result = 0;
    for (int i = 0; i < 4; i++) {
        uint32_t pick = t.word(C) >> 4 * i;
        uint32_t byte = bytes >> 8 * (pick & 7) & 0xff;
        if (pick & 8) byte = byte & 0x80 ? 0xff : 0;
        result |= byte << 8 * i;
    }
    t.set(D, result);
}

// a b + c, rounded in another way than to the nearest. `volatile` keeps the sum between the two calls.
static float multiply_add_rounded(int rounding, float a, float b, float c) {
    volatile float factor = a;
    fesetround(rounding);
    volatile float result = fmaf(factor, b, c);
    fesetround(FE_TONEAREST);
    return result;
}

static float flushed(float x) { return std::fpclassify(x) == FP_SUBNORMAL ? copysignf(0, x) : x; }  // .ftz

// In a pair, the first operand goes to the upper half.
static uint32_t pair_of(float upper, float lower, Format format) {
    return code_of(upper, format) << format.bits() | code_of(lower, format);
}

template <const Format &TO, const Format &FROM>
static void convert_pair(Thread &t) {
    t.set(D, pair_of(value_of(t.word(A) >> FROM.bits(), FROM), value_of(t.word(A), FROM), TO));
}

// The product of two f16 is exact in a float, so it is rounded only once.
static void multiply_pairs(Thread &t) {
    auto product = [&](int shift) {
        return value_of(t.word(A) >> shift, HALF) * value_of(t.word(B) >> shift, HALF);
    };
    t.set(D, pair_of(product(16), product(0), HALF));
}

// The emulator rounds this one once, by way of a double.
static void multiply_add_pairs(Thread &t) {
    t.set(D, emulator::multiply_add_halves(t.word(A), t.word(B), t.word(C)));
}

// ---- 3. Memory --------------------------------------------------------------

// Where the bytes at an operand's address lie. The emulator guards the card's global memory by itself.
static char *locate(const Thread &t, int operand, Space space, size_t bytes) {
    uint64_t address = space == SHARED ? t.word(operand) : t.bits(operand);
    t.require(address % bytes == 0, "an address is misaligned");

    if (space == SHARED) {
        t.require(address + bytes <= t.launch.shared_bytes, "an address is outside the shared memory");
        return emulator::shared + address;
    }
    if (space == PARAMETERS) {
        t.require(address + bytes <= t.launch.parameters.size(), "an address is outside the parameters");
        return (char *)t.launch.parameters.data() + address;
    }
    return same_bits<char *>(address);
}

static void load(Thread &t) {  // ld {values}, [address]
    int n = t.n_operands() - 1;
    size_t size = t.now->type.bits / 8;
    const char *from = locate(t, n, t.now->space, n * size);
    for (int i = 0; i < n; i++) {
        uint64_t value = 0;
        memcpy(&value, from + i * size, size);
        t.set(i, extend(value, t.now->type));
    }
}

static void store(Thread &t) {  // st [address], {values}
    int n = t.n_operands() - 1;
    size_t size = t.now->type.bits / 8;
    char *to = locate(t, 0, t.now->space, n * size);
    for (int i = 0; i < n; i++) {
        uint64_t value = t.bits(1 + i);
        memcpy(to + i * size, &value, size);
    }
}

// atom d, [a], b; or red [a], b, which has no result. One thread runs at a time, so any change is atomic.
template <uint32_t CHANGE(uint32_t old, uint32_t b)>
static void atomically(Thread &t) {
    int address = t.n_operands() - 2;
    auto *cell = (uint32_t *)locate(t, address, t.now->space, 4);
    uint32_t old = *cell;
    *cell = CHANGE(old, t.word(address + 1));
    if (address == A) t.set(D, old);
}

static uint32_t plus(uint32_t old, uint32_t b) { return old + b; }
static uint32_t next_up_to(uint32_t old, uint32_t b) { return old >= b ? 0 : old + 1; }

static uint32_t plus_real(uint32_t old, uint32_t b) {  // in global memory, subnormals count as zero
    return same_bits<uint32_t>(flushed(flushed(same_bits<float>(old)) + flushed(same_bits<float>(b))));
}

// cp.async [to], [from], size, and perhaps how many of those bytes to read. The rest are zeros.
static void start_copy(Thread &t) {
    size_t size = t.word(2);
    size_t read = t.n_operands() > 3 ? t.word(3) : size;
    t.require(size == 4 || size == 8 || size == 16, "cp.async copies 4, 8 or 16 bytes");
    t.require(read <= size, "cp.async reads more than it copies");

    char bytes[16] = {};
    memcpy(bytes, locate(t, 1, GENERIC, size), read);

    // Until the wait, the place holds neither the old bytes nor the new.
    char *to = locate(t, 0, SHARED, size);
    memset(to, 0xff, size);
    emulator::start_copy(to, bytes, size);
}

// ---- 4. Warps ---------------------------------------------------------------

static Thread *lanes[32];

// Waits for the warp's other lanes. The emulator then calls EXECUTE once, for all of them.
template <void EXECUTE()>
static void together(Thread &t) {
    lanes[threadIdx.x % 32] = &t;
    emulator::meet([](emulator::Lane *) { EXECUTE(); }, t.now->line);
}

// The last operand of shfl, vote and bar.warp names the lanes that take part.
static void require_all_lanes() {
    for (Thread *t : lanes) t->require(t->word(t->n_operands() - 1) == ~0u, "only whole warps are emulated");
}

// shfl.bfly d|p, a, b, c, lanes: d is the a of lane ^ b. c could divide the warp, and is 31 if it does not.
static void shuffle() {
    require_all_lanes();
    int a = lanes[0]->now->n_results;
    uint32_t values[32];
    for (int l = 0; l < 32; l++) values[l] = lanes[l]->word(a);

    for (int l = 0; l < 32; l++) {
        Thread &t = *lanes[l];
        t.require(t.word(a + 2) == 31, "only a shuffle across the whole warp is emulated");
        t.set(D, values[l ^ (t.word(a + 1) & 31)]);
        if (a == 2) t.set(1, true);  // p: that lane exists
    }
}

static void vote_any() {
    require_all_lanes();
    bool any = false;
    for (Thread *t : lanes) any |= t->truth(A);
    for (Thread *t : lanes) t->set(D, any);
}

static bool barrier(Thread &t, int number, bool vote) {
    t.require(t.word(number) == 0, "only barrier 0 is emulated");
    return emulator::barrier(vote, t.now->line);
}

// ldmatrix {matrices}, [row]: each matrix is 8 x 8 cells of 16 bits, and eight lanes in turn give the
// addresses of its rows. Four lanes in turn receive a row, two cells each; or with .trans, a column.
template <bool TRANSPOSED>
static void load_matrices() {
    int n = lanes[0]->now->n_results;
    uint16_t cells[4][8][8] = {};
    for (int l = 0; l < 8 * n; l++) memcpy(cells[l / 8][l % 8], locate(*lanes[l], n, SHARED, 16), 16);

    for (int m = 0; m < n; m++) {
        auto cell = [&](int i, int j) -> uint32_t { return TRANSPOSED ? cells[m][j][i] : cells[m][i][j]; };
        for (int l = 0; l < 32; l++) {
            int first = l % 4 * 2;
            lanes[l]->set(m, cell(l / 4, first + 1) << 16 | cell(l / 4, first));
        }
    }
}

// Where element i of a lane's fragment lies, by the manual's "Matrix Fragments for mma.m16n8k16" and
// "m16n8k32". It numbers a fragment's elements from the low bits of its first register on.
struct Place {
    int row, column;
};

struct Fragments {
    int group, in_group;  // the manual's groupID and threadID_in_group

    Place of_c(int i) const { return {i < 2 ? group : group + 8, in_group * 2 + (i & 1)}; }
};

struct M16N8K16 : Fragments {
    static constexpr int K = 16;

    Place of_a(int i) const {
        bool upper = i < 2 || (4 <= i && i < 6);
        return {upper ? group : group + 8, in_group * 2 + (i & 1) + (i < 4 ? 0 : 8)};
    }
    Place of_b(int i) const { return {in_group * 2 + (i & 1) + (i < 2 ? 0 : 8), group}; }
};

struct M16N8K32 : Fragments {
    static constexpr int K = 32;

    Place of_a(int i) const {
        bool upper = i < 4 || (8 <= i && i < 12);
        return {upper ? group : group + 8, in_group * 4 + (i & 3) + (i < 8 ? 0 : 16)};
    }
    Place of_b(int i) const { return {in_group * 4 + (i & 3) + (i < 4 ? 0 : 16), group}; }
};

// mma {4 of d}, {4 of a}, {2 of b}, {4 of c}: d = a b + c
template <class Shape, const Format &FORMAT>
static void multiply_matrices() {
    enum { FIRST_A = 4, FIRST_B = 8, FIRST_C = 10 };
    constexpr int PER_WORD = 32 / FORMAT.bits();
    uint16_t a[16][Shape::K], b_transposed[8][Shape::K];
    float c[16][8];

    // Gather the three matrices from the lanes.
    for (int l = 0; l < 32; l++) {
        const Thread &t = *lanes[l];
        Shape shape = {{l >> 2, l % 4}};
        auto element = [&](int first, int i) {
            return t.word(first + i / PER_WORD) >> i % PER_WORD * FORMAT.bits() & ones(FORMAT.bits());
        };
        for (int i = 0; i < 4 * PER_WORD; i++)
            a[shape.of_a(i).row][shape.of_a(i).column] = element(FIRST_A, i);
        for (int i = 0; i < 2 * PER_WORD; i++)
            b_transposed[shape.of_b(i).column][shape.of_b(i).row] = element(FIRST_B, i);
        for (int i = 0; i < 4; i++) c[shape.of_c(i).row][shape.of_c(i).column] = t.real(FIRST_C + i);
    }

    // Multiply, and hand out the result.
    tensor_core<FORMAT>(c, a, b_transposed);
    for (int l = 0; l < 32; l++) {
        Fragments shape = {l >> 2, l % 4};
        for (int i = 0; i < 4; i++) lanes[l]->set_real(i, c[shape.of_c(i).row][shape.of_c(i).column]);
    }
}

// ---- 5. The table -----------------------------------------------------------
// A pattern must match the whole opcode, so no modifier is ever overlooked. Its dots are plain dots.

#define INTEGER ".[bus](8|16|32|64)"
#define LOGICAL "(.pred|.b16|.b32|.b64)"
#define ANY "(.pred|.f32|.f64|" INTEGER ")"
#define MEMORY "(.volatile)?(.global|.shared|.param)?(.v2|.v4)?" ANY
#define DOES(statement) [](Thread &t) { statement; }

// Rounds towards zero, and clamps to the range of an s32. NaN becomes 0.
static int64_t whole_part(float x) {
    return std::isnan(x) ? 0 : (int64_t)fmin(fmax(x, INT32_MIN), INT32_MAX);
}

static void nothing(Thread &) {}

static const struct {
    const char *pattern;
    void (*execute)(Thread &);
} MEANINGS[] = {
    // Integers. The operands are extended to 64 bits, so a product of 32 bits by 32 is already .wide.
    {"mov" ANY, move},
    {"selp" ANY, DOES(t.set(D, t.truth(C) ? t.bits(A) : t.bits(B)))},
    {"add" INTEGER, DOES(t.set(D, t.bits(A) + t.bits(B)))},
    {"sub" INTEGER, DOES(t.set(D, t.bits(A) - t.bits(B)))},
    {"neg" INTEGER, DOES(t.set(D, -t.bits(A)))},
    {"mul.(lo|wide)" INTEGER, DOES(t.set(D, t.integer(A) * t.integer(B)))},
    {"mad.(lo|wide)" INTEGER, DOES(t.set(D, t.integer(A) * t.integer(B) + t.bits(C)))},
    {"mul.hi.[us](16|32)", DOES(t.set(D, t.integer(A) * t.integer(B) >> t.now->type.bits))},
    {"div" INTEGER, DOES(t.set(D, quotient(t)))},
    {"rem" INTEGER, DOES(t.set(D, t.integer(A) - quotient(t) * t.integer(B)))},
    {"min" INTEGER, DOES(t.set(D, t.bits(order_of_integers(t) == LESS ? A : B)))},
    {"max" INTEGER, DOES(t.set(D, t.bits(order_of_integers(t) == GREATER ? A : B)))},
    {"setp.eq" INTEGER, compare_integers<EQUAL>},
    {"setp.ne" INTEGER, compare_integers<LESS | GREATER>},
    {"setp.lt" INTEGER, compare_integers<LESS>},
    {"setp.le" INTEGER, compare_integers<LESS | EQUAL>},
    {"setp.gt" INTEGER, compare_integers<GREATER>},
    {"setp.ge" INTEGER, compare_integers<GREATER | EQUAL>},

    // Bits.
    {"and" LOGICAL, DOES(t.set(D, t.bits(A) & t.bits(B)))},
    {"or" LOGICAL, DOES(t.set(D, t.bits(A) | t.bits(B)))},
    {"xor" LOGICAL, DOES(t.set(D, t.bits(A) ^ t.bits(B)))},
    {"not" LOGICAL, DOES(t.set(D, ~t.bits(A)))},
    {"shl" INTEGER, shift_left},
    {"shr" INTEGER, shift_right},
    {"shf.l.wrap.b32", funnel_shift_left},
    {"bfe.u(32|64)", DOES(t.set(D, t.integer(A) >> t.word(B) & ones(t.word(C))))},
    {"bfi.b(32|64)", insert_field},
    {"prmt.b32", permute_bytes},

    // Floats. The .approx ones are up to two bits more exact here than on a card.
    {"add(.rn)?.f32", DOES(t.set_real(D, t.real(A) + t.real(B)))},
    {"sub(.rn)?.f32", DOES(t.set_real(D, t.real(A) - t.real(B)))},
    {"mul(.rn)?.f32", DOES(t.set_real(D, t.real(A) * t.real(B)))},
    {"mul(.rn)?.f16x2", multiply_pairs},
    {"fma.rn.f16x2", multiply_add_pairs},
    {"div.rn.f32", DOES(t.set_real(D, t.real(A) / t.real(B)))},
    {"rcp.rn.f32", DOES(t.set_real(D, 1 / t.real(A)))},
    {"fma.rn.f32", DOES(t.set_real(D, fmaf(t.real(A), t.real(B), t.real(C))))},
    {"fma.rm.f32", DOES(t.set_real(D, multiply_add_rounded(FE_DOWNWARD, t.real(A), t.real(B), t.real(C))))},
    {"add.rz.f32", DOES(t.set_real(D, multiply_add_rounded(FE_TOWARDZERO, t.real(A), 1, t.real(B))))},
    {"neg.f32", DOES(t.set_real(D, -t.real(A)))},
    {"abs.f32", DOES(t.set_real(D, fabsf(t.real(A))))},
    {"min.f32", DOES(t.set_real(D, fminf(t.real(A), t.real(B))))},
    {"max.f32", DOES(t.set_real(D, fmaxf(t.real(A), t.real(B))))},
    {"copysign.f32", DOES(t.set_real(D, copysignf(t.real(B), t.real(A))))},
    {"div.approx.f32", DOES(t.set_real(D, t.real(A) * flushed(1 / t.real(B))))},
    {"rcp.approx.ftz.f32", DOES(t.set_real(D, flushed(1 / flushed(t.real(A)))))},
    {"rsqrt.approx.f32", DOES(t.set_real(D, 1 / sqrtf(t.real(A))))},
    {"ex2.approx.f32", DOES(t.set_real(D, exp2f(t.real(A))))},
    {"ex2.approx.ftz.f32", DOES(t.set_real(D, flushed(exp2f(t.real(A)))))},
    {"setp.eq.f32", compare_reals<EQUAL>},
    {"setp.lt.f32", compare_reals<LESS>},
    {"setp.le.f32", compare_reals<LESS | EQUAL>},
    {"setp.gt.f32", compare_reals<GREATER>},
    {"setp.ge.f32", compare_reals<GREATER | EQUAL>},
    {"setp.num.f32", compare_reals<LESS | EQUAL | GREATER>},
    {"setp.nan.f32", compare_reals<UNORDERED>},
    {"setp.neu.f32", compare_reals<UNORDERED | LESS | GREATER>},
    {"setp.ltu.f32", compare_reals<UNORDERED | LESS>},
    {"setp.leu.f32", compare_reals<UNORDERED | LESS | EQUAL>},
    {"setp.gtu.f32", compare_reals<UNORDERED | GREATER>},
    {"setp.geu.f32", compare_reals<UNORDERED | GREATER | EQUAL>},

    // Conversions: to the first type, from the second.
    {"cvt" INTEGER INTEGER, DOES(t.set(D, extend(t.integer(A), t.now->type)))},
    {"cvt.rn.f32.s(16|32|64)", DOES(t.set_real(D, (float)t.signed_integer(A)))},
    {"cvt.rn.f32.u(16|32|64)", DOES(t.set_real(D, (float)t.integer(A)))},
    {"cvt.rzi.s32.f32", DOES(t.set(D, whole_part(t.real(A))))},
    {"cvt.sat.f32.f32", DOES(t.set_real(D, t.real(A) > 0 ? fminf(t.real(A), 1) : 0))},
    {"cvt.f64.f32", DOES(t.set(D, same_bits<uint64_t>((double)t.real(A))))},
    {"cvt.f32.f16", DOES(t.set_real(D, value_of(t.word(A), HALF)))},
    {"cvt.rn.f16.f32", DOES(t.set(D, code_of(t.real(A), HALF)))},
    {"cvt.rn.f16x2.f32", DOES(t.set(D, pair_of(t.real(A), t.real(B), HALF)))},
    {"cvt.rn.satfinite.e4m3x2.f32", DOES(t.set(D, pair_of(t.real(A), t.real(B), E4M3)))},
    {"cvt.rn.satfinite.e4m3x2.f16x2", convert_pair<E4M3, HALF>},
    {"cvt.rn.f16x2.e4m3x2", convert_pair<HALF, E4M3>},

    // Memory. cvta makes a generic address, and cvta.to the reverse.
    {"ld" MEMORY, load},
    {"st" MEMORY, store},
    {"cvta(.to)?.global.u64", move},
    {"cvta.shared.u64", DOES(t.set(D, (uintptr_t)emulator::shared + t.word(A)))},
    {"cvta.to.shared.u64", DOES(t.set(D, t.bits(A) - (uintptr_t)emulator::shared))},
    {"cvta.param.u64", DOES(t.set(D, (uintptr_t)t.launch.parameters.data() + t.bits(A)))},
    {"(atom|red)(.global|.shared)?.add.u32", atomically<plus>},
    {"atom(.global|.shared)?.inc.u32", atomically<next_up_to>},
    {"(atom|red).global.add.f32", atomically<plus_real>},
    {"membar.gl|fence.sc.gpu", nothing},  // here every write is seen at once
    {"cp.async.c[ag].shared.global(.L2::(64|128|256)B)?", start_copy},
    {"cp.async.commit_group", [](Thread &) { emulator::commit_copies(); }},
    {"cp.async.wait_group", DOES(emulator::finish_copies((int)t.word(0)))},

    // Warps.
    {"shfl.sync.bfly.b32", together<shuffle>},
    {"vote.sync.any.pred", together<vote_any>},
    {"bar.warp.sync", together<require_all_lanes>},
    {"ldmatrix.sync.aligned.m8n8.x[124].shared.b16", together<load_matrices<false>>},
    {"ldmatrix.sync.aligned.m8n8.x[124].trans.shared.b16", together<load_matrices<true>>},
    {"mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32", together<multiply_matrices<M16N8K16, HALF>>},
    {"mma.sync.aligned.m16n8k32.row.col.f32.e4m3.e4m3.f32", together<multiply_matrices<M16N8K32, E4M3>>},

    // Control. The emulator starts the next kernel as early as any card could, without being told that it
    // may.
    {"bra(.uni)?", DOES(t.next = &t.launch.kernel->code[t.bits(0)])},
    {"ret", DOES(t.next = nullptr)},
    {"trap", DOES(t.require(false, "the kernel trapped"))},
    {"bar.sync", DOES(barrier(t, 0, false))},
    {"bar.red.or.pred", DOES(t.set(D, barrier(t, A, t.truth(B))))},
    {"griddepcontrol.launch_dependents", nothing},
    {"griddepcontrol.wait", [](Thread &) { emulator::wait_for_previous(); }},
};

// ---- 6. Decoding and running ------------------------------------------------

static Instruction decode_anew(const std::string &opcode, int line) {
    static const std::vector<std::regex> patterns = [] {
        std::vector<std::regex> all;
        for (const auto &meaning : MEANINGS)
            all.emplace_back(std::regex_replace(meaning.pattern, std::regex("[.]"), "[.]"));
        return all;
    }();

    // Find its row.
    size_t row = 0;
    while (row < patterns.size() && !std::regex_match(opcode, patterns[row])) row++;
    if (row == patterns.size())
        stop(UNREADABLE, line, "unknown instruction " + opcode + ". Add it to tests/ptx/instructions.cc");
    Instruction instruction = {};
    instruction.execute = MEANINGS[row].execute;

    // Read the types and the state space from its modifiers. One without a type is a predicate's.
    static const std::regex type_name("[.]([busf])([0-9]+)");
    std::vector<Type> types;
    for (std::sregex_iterator match(opcode.begin(), opcode.end(), type_name), end; match != end; ++match)
        types.push_back({stoi(match->str(2)), match->str(1) == "s"});
    if (types.empty()) types.push_back({1, false});
    instruction.type = types.front();
    instruction.source_type = types.back();

    if (opcode.find(".shared") != std::string::npos) instruction.space = SHARED;
    if (opcode.find(".param") != std::string::npos) instruction.space = PARAMETERS;
    return instruction;
}

Instruction decode(const std::string &opcode, int line) {
    static std::map<std::string, Instruction> known;
    if (!known.count(opcode)) known[opcode] = decode_anew(opcode, line);

    Instruction instruction = known[opcode];
    instruction.line = line;
    return instruction;
}

void run_thread(const Launch &launch) {
    // A register that was never written holds NaN.
    Kernel &kernel = *launch.kernel;
    Thread t = {launch, std::vector<uint64_t>(kernel.n_registers, ~0ull), nullptr, kernel.code.data()};
    const uint64_t fixed[N_FIXED_REGISTERS] = {0,          threadIdx.x, blockDim.x, blockIdx.x, blockIdx.y,
                                               blockIdx.z, gridDim.x,   gridDim.y,  gridDim.z};
    std::copy(fixed, fixed + N_FIXED_REGISTERS, t.registers.begin());

    while (t.next) {
        t.now = t.next;
        t.next++;
        if ((t.registers[t.now->guard] & 1) != t.now->runs_if) continue;
        t.now->times_run++;
        t.now->execute(t);
    }
}

}  // namespace ptx
