/* cuda.cu: the operations of the forward pass, on an NVIDIA GPU. run.c has each one as plain loops.
 *
 * To decode one token the card must read every weight once, and has almost nothing to compute. So FP8
 * weights stay FP8 until they are in registers, enough copies are always under way to keep the memory busy,
 * and the gaps between kernels are closed: a step is one CUDA graph, and each kernel starts before the last
 * ends. A long prompt uses the same kernels with larger tiles, and is bound by the tensor cores instead.
 *
 *   1. Instructions   mma, ldmatrix, cp.async, programmatic dependent launch, FP8 to f16
 *   2. Threads        what lanes, warps and blocks do together
 *   3. The card       errors, launches, memory, weights
 *   4. Rows           embedding, RMSNorm, and what works channel by channel
 *   5. Matmul         one kernel in five sizes of tile, with split-K
 *   6. FP8 x FP8      a long prompt's matmul, with the activations rounded to FP8 too
 *   7. Packed weights the matmul for 4 to 8 bits, widened in registers
 *   8. Experts        route, the matmul of part 5, combine
 *   9. Attention      RoPE and the paged KV cache, in f16 or FP8; flash attention, split over blocks
 *  10. DeltaNet       the convolution and the delta rule
 *  11. Wide heads     flash attention for heads of 512, and for latents
 *  12. Latents        a matmul for each head; the latent cache
 *  13. The indexer    scores for the whole past, and a radix select of the best
 *  14. Summaries      each row's best logits
 *  15. Steps          one copy in, one CUDA graph, one copy out
 *  16. Opening
 *
 * To learn how FP8 weights are multiplied, read parts 1, 5 and 6. These are the words:
 *
 *   kernel        a function that runs on the card, as a grid of blocks
 *   block         threads on one streaming multiprocessor (SM), which have a small, fast shared memory
 *   warp          32 threads of a block, its lanes, which move together and can swap registers (a shuffle)
 *   tensor core   the part of an SM that multiplies small matrices for a warp: f16 or FP8, with sums in f32
 *   fragment      the cells of such a matrix that one lane holds in its registers
 *   tile          the part of a large matrix that one block works on
 *   chunk         16 bytes, the most that a thread moves at once: 8 f16, or 16 FP8
 *
 * Sums are made in a fixed order, so a step gives the same bits whenever it has the same batch. Everything
 * but part 6 needs only sm_80 and 99 KB of shared memory. core.h has the structs, and the shapes' letters. */
#include <cuda_fp16.h>
#include <cuda_fp8.h>
#include <stdio.h>
#include <stdlib.h>

#include <algorithm>
#include <cmath>
#include <map>
#include <new>
#include <set>
#include <vector>

#include "core.h"

#define MEMBER __device__ __forceinline__  // a member function that runs on the card
#define DEVICE static MEMBER               // any other that does
#define UNROLLED _Pragma("unroll")         // an array stays in registers only if its indices are constants
#define NOT_UNROLLED _Pragma("unroll 1")

// ---- 1. Instructions --------------------------------------------------------
// Each wraps one instruction of PTX, the card's assembly language. These are the only lines that
// tests/cuda/emulator.h replaces.

#ifndef EMULATED
DEVICE char *shared_memory() {
    extern __shared__ __align__(128) char bytes[];
    return bytes;
}

DEVICE uint32_t in_shared(const void *pointer) { return (uint32_t)__cvta_generic_to_shared(pointer); }

// mma, matrix multiply-accumulate: a tensor core adds A (16 x 16) times B (16 x 8) to C (16 x 8) for one
// warp. Each word of A and B is two f16, neighbours in k. These are the fragments of lane 4 g + t:
//
//                    k = 2t, 2t+1   k = 2t+8, 2t+9                     column 2t   column 2t+1
//     A, row g           a.x             a.z             C, row g         c.x          c.y
//     A, row g + 8       a.y             a.w             C, row g + 8     c.z          c.w
//     B, column g        b0              b1
DEVICE void mma(float4 &c, uint4 a, uint32_t b0, uint32_t b1) {
    asm volatile(
        "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0,%1,%2,%3},{%4,%5,%6,%7},{%8,%9},{%0,%1,%2,%3};"
        : "+f"(c.x), "+f"(c.y), "+f"(c.z), "+f"(c.w)
        : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1));
}

// The same on FP8, twice as deep in the same time: A is 16 x 32 and B is 32 x 8. Each word is four FP8. Those
// of a.x, a.y and b0 have k = 4t to 4t+3, and the others the same plus 16. Only sm_89 and sm_120 gain by it.
DEVICE void mma_fp8(float4 &c, uint4 a, uint32_t b0, uint32_t b1) {
#if (__CUDA_ARCH__ == 890 || __CUDA_ARCH__ >= 1200) && CUDART_VERSION >= 12040
    asm volatile("mma.sync.aligned.m16n8k32.row.col.f32.e4m3.e4m3.f32 "
                 "{%0,%1,%2,%3},{%4,%5,%6,%7},{%8,%9},{%0,%1,%2,%3};"
                 : "+f"(c.x), "+f"(c.y), "+f"(c.z), "+f"(c.w)
                 : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1));
#else
    __trap();  // has_fp8_mma keeps the host from coming here
#endif
}

DEVICE uint32_t multiply_pairs(uint32_t a, uint32_t b) {  // two f16 times two f16
    uint32_t product;
    asm("mul.rn.f16x2 %0,%1,%2;" : "=r"(product) : "r"(a), "r"(b));
    return product;
}

DEVICE uint32_t multiply_add_pairs(uint32_t a, uint32_t b, uint32_t c) {  // a b + c, rounded once
    uint32_t sum;
    asm("fma.rn.f16x2 %0,%1,%2,%3;" : "=r"(sum) : "r"(a), "r"(b), "r"(c));
    return sum;
}

// ldmatrix: one warp loads four 8 x 8 matrices of f16 from shared memory, as fragments. Lane 8 m + r points
// at row r of matrix m. Word m of lane 4 g + t receives that matrix's cells [g][2t] and [g][2t+1].
DEVICE uint4 load_matrices(const uint4 *row) {
    uint4 m;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3},[%4];"
                 : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w)
                 : "r"(in_shared(row))
                 : "memory");
    return m;
}

// The same, but the lane receives the cells [2t][g] and [2t+1][g].
DEVICE uint4 load_transposed(const uint4 *row) {
    uint4 m;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3},[%4];"
                 : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w)
                 : "r"(in_shared(row))
                 : "memory");
    return m;
}

// cp.async: starts to copy a chunk to shared memory, or zeros if it is not `real`, and goes on at once.
DEVICE void copy_async(uint4 *to, const void *from, bool real) {
    asm volatile("cp.async.cg.shared.global.L2::128B [%0],[%1],16,%2;" ::"r"(in_shared(to)), "l"(from),
                 "r"(real ? 16 : 0)
                 : "memory");
}

DEVICE void copy_float_async(float *to, const float *from) {
    asm volatile("cp.async.ca.shared.global [%0],[%1],4;" ::"r"(in_shared(to)), "l"(from) : "memory");
}

// A thread commits its copies in groups, and later awaits all but the latest few groups.
DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int GROUPS_LEFT>
DEVICE void await_copies() {
    asm volatile("cp.async.wait_group %0;" ::"n"(GROUPS_LEFT) : "memory");
}

// Programmatic dependent launch: from sm_90 on, a kernel may let the next one start early, so that the two
// overlap. Until that one has called await_previous, it may read the weights and the batch, and nothing else.
// For this reason no pointer in this file is __restrict__: the compiler could move its loads above the wait.
#if __CUDA_ARCH__ >= 900
DEVICE void let_next_start() { asm volatile("griddepcontrol.launch_dependents;" ::: "memory"); }
DEVICE void await_previous() { asm volatile("griddepcontrol.wait;" ::: "memory"); }
#else
DEVICE void let_next_start() {}
DEVICE void await_previous() {}
#endif
#endif

// `widen` turns four FP8 values into four f16, which are FP8_UNIT times too small. From sm_89 on there is an
// instruction for it, which CUDA 12.0 allows only from sm_90. Else the bits move to where an f16 has them:
//
//     FP8 (E4M3)   s eeee mmm        ->        f16   s 0eeee mmm0000000
//
// That is exact but for the exponent's bias, 15 in place of 7, which makes each value 2^8 times too small.
#if __CUDA_ARCH__ >= 900 || (__CUDA_ARCH__ >= 890 && CUDART_VERSION >= 12010)
constexpr float FP8_UNIT = 1;

DEVICE uint2 widen(uint32_t bytes) {
    uint2 halves;
    asm("{.reg .b16 a,b; mov.b32 {a,b},%2; cvt.rn.f16x2.e4m3x2 %0,a; cvt.rn.f16x2.e4m3x2 %1,b;}"
        : "=r"(halves.x), "=r"(halves.y)
        : "r"(bytes));
    return halves;
}
#else
constexpr float FP8_UNIT = 256;

DEVICE uint32_t widen_pair(uint32_t pair) {  // each half of the word has an FP8 in its top byte
    uint32_t signs = pair & 0x80008000;
    uint32_t magnitudes = pair & 0x7f007f00;
    return signs | magnitudes >> 1;
}

DEVICE uint2 widen(uint32_t bytes) {
    uint32_t low = widen_pair(__byte_perm(bytes, 0, 0x1404));   // from bytes 0 and 1
    uint32_t high = widen_pair(__byte_perm(bytes, 0, 0x3424));  // from bytes 2 and 3
    return make_uint2(low, high);
}
#endif

// ---- 2. Threads -------------------------------------------------------------

constexpr unsigned ALL_LANES = ~0u;
constexpr int BLOCK = 256;  // threads, in the simple kernels

DEVICE int thread() { return (int)threadIdx.x; }
DEVICE int lane() { return (int)(threadIdx.x % 32); }
DEVICE int warp() { return (int)(threadIdx.x / 32); }

// For a kernel that has nothing to do while the one before it ends.
DEVICE void begin_kernel() {
    let_next_start();
    await_previous();
}

// A butterfly reduction: each group of LANES neighbours shuffles with ever more distant partners, until every
// lane has the group's result.
template <int LANES = 32>
DEVICE float lanes_sum(float x) {
    UNROLLED for (int distance = 1; distance < LANES; distance *= 2) {
        x += __shfl_xor_sync(ALL_LANES, x, distance);
    }
    return x;
}

template <int LANES = 32, class Number>
DEVICE Number lanes_max(Number x) {
    UNROLLED for (int distance = 1; distance < LANES; distance *= 2) {
        Number other = __shfl_xor_sync(ALL_LANES, x, distance);
        x = other > x ? other : x;
    }
    return x;
}

// The sum over a whole block, in every thread. `by_warp` is 32 floats of shared memory.
DEVICE float block_sum(float x, float *by_warp) {
    // Each warp adds up its own lanes...
    x = lanes_sum(x);
    if (lane() == 0) by_warp[warp()] = x;
    __syncthreads();

    // ...and then all the warps' sums.
    int n_warps = (int)blockDim.x / 32;
    return lanes_sum(lane() < n_warps ? by_warp[lane()] : 0);
}

// When a sum is too little work to fill the card, n blocks each take a part and write it to scratch memory.
// This is true in the block that finishes last, which then sees all the parts and adds them up. That saves a
// second kernel, and no block ever waits for another. The counter wraps to 0, ready for its next use.
DEVICE bool last_to_arrive(unsigned *counter, int n) {
    bool last = false;
    __syncthreads();

    // The fences put this block's writes before the count, and its reads of the other parts after it.
    if (thread() == 0) {
        __threadfence();
        unsigned earlier = atomicInc(counter, n - 1);
        last = earlier == (unsigned)n - 1;
        __threadfence();
    }
    return __syncthreads_or(last);
}

// Where a chunk of a tile lies in shared memory. That memory has 32 banks of 4 bytes, so the eight chunks
// that it serves at once must lie at different places in their 128-byte lines, or they take turns: a bank
// conflict. So each row holds its chunks in a different order, which is called a swizzle. This one suits both
// ways of reading below: one chunk of eight rows, and two chunks of four rows.
template <int CHUNKS>  // in a row
DEVICE uint4 *chunk_at(uint4 *tile, int row, int chunk) {
    int swizzle = CHUNKS == 4 ? (row >> 1) & 3 : (5 * row) & 7;
    return tile + row * CHUNKS + (chunk ^ swizzle);
}

// The same, from a corner that all lanes share. The swizzle repeats every 8 rows and chunks. Saying so lets
// the compiler use one address and many constant offsets, where it would otherwise run out of registers.
template <int CHUNKS>
DEVICE uint4 *chunk_at(uint4 *tile, int first_row, int first_chunk, int row, int chunk) {
    return chunk_at<CHUNKS>(tile, row, first_chunk % 8 + chunk) + first_row * CHUNKS + first_chunk / 8 * 8;
}

// `narrow` rounds to f16. An outlier is clamped, so that it does not become a row of NaN. A NaN stays one.
DEVICE float within_f16(float x) { return fabsf(x) > 65504 ? copysignf(65504, x) : x; }
DEVICE __half narrow(float x) { return __float2half_rn(within_f16(x)); }

DEVICE uint32_t pack(float low, float high) {  // two f16 in a word
    __half2_raw pair = __floats2half2_rn(low, high);
    return pair.x | (uint32_t)pair.y << 16;
}

DEVICE uint2 narrow(float4 v) {
    uint32_t low = pack(within_f16(v.x), within_f16(v.y));
    uint32_t high = pack(within_f16(v.z), within_f16(v.w));
    return make_uint2(low, high);
}

// FP8 has three bits of fraction, and reaches only from 2^-9 to 448. So a group of values is first divided by
// a scale that brings its largest to the top of that range. What lies beyond is clamped.
constexpr float LARGEST_FP8 = 448;

DEVICE uint32_t pack_fp8(float low, float high) {  // two FP8 in the lower half of a word
    return __nv_cvt_float2_to_fp8x2(make_float2(low, high), __NV_SATFINITE, __NV_E4M3);
}

DEVICE float2 unpack(uint32_t pair) {  // the reverse of `pack`
    __half_raw low, high;
    low.x = (uint16_t)pair;
    high.x = (uint16_t)(pair >> 16);
    return make_float2(__half2float(low), __half2float(high));
}

DEVICE float4 unpack(uint2 pairs) {
    float2 low = unpack(pairs.x);
    float2 high = unpack(pairs.y);
    return make_float4(low.x, low.y, high.x, high.y);
}

// Arithmetic on four floats at a time.
DEVICE float4 operator+(float4 a, float4 b) {
    return make_float4(a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w);
}

DEVICE float4 operator*(float4 a, float4 b) {
    return make_float4(a.x * b.x, a.y * b.y, a.z * b.z, a.w * b.w);
}

DEVICE float4 operator*(float a, float4 b) { return make_float4(a, a, a, a) * b; }

DEVICE float add_dot(float sum, float4 a, float4 b) {  // sum + a.b
    return sum + a.x * b.x + a.y * b.y + a.z * b.z + a.w * b.w;
}

DEVICE float sigmoid(float x) { return __fdividef(1, 1 + expf(-x)); }
DEVICE float silu(float x) { return x * sigmoid(x); }

// GELU has the same form as SiLU, since (1 + tanh(y)) / 2 = sigmoid(2 y).
DEVICE float activate(float x, Activation activation) {
    return x * sigmoid(activation == SILU ? x : 1.5957691f * (x + 0.044715f * x * x * x));
}

template <class Number>
DEVICE Number *row_of(Rows rows, int i) {
    return (Number *)rows.data + (size_t)i * rows.width;
}

// A value and its id as one integer, which is larger for a larger value, and then for a lower id. So no two
// are equal, and "the best k" has one answer. NaN ranks as -infinity, and 0 is below every rank.
using Rank = unsigned long long;

DEVICE Rank rank_of(float value, int id) {
    value = value != value ? -INFINITY : value + 0.0f;  // the sum turns -0 into 0
    uint32_t bits;
    memcpy(&bits, &value, 4);

    // Floats sort as their bits do, once the negative ones are inverted and the others put above them.
    bool negative = bits >> 31;
    uint32_t ordered = negative ? ~bits : bits | 1u << 31;
    return (Rank)ordered << 32 | ~(uint32_t)id;
}

DEVICE int id_of(Rank rank) { return (int)~(uint32_t)rank; }  // -1 for 0

DEVICE int count_above(const Rank *ranks, int n, Rank rank) {
    int count = 0;
    for (int i = 0; i < n; i++) count += ranks[i] > rank ? 1 : 0;
    return count;
}

// ---- 3. The card ------------------------------------------------------------

struct GpuBatch {  // the arrays of a Batch, in the card's memory
    const Token *tokens;
    const Span *spans;
    const int *outputs, *sources;
    const int *next_save;  // (T + 1) the first token from this one on that saves a state, or T
    const float *temperatures, *rotations;
};

struct FlashTask;  // part 9

// Attention's work in a step. Layers that agree in all these share one.
struct FlashPlan {
    int heads, kv_heads, window;
    bool wide;  // it is for the kernel of part 11
    int top_k;  // of an indexer, or 0
    const FlashTask *tasks;
};

struct Scratch {  // for blocks that share a sum: see last_to_arrive
    float4 *parts;
    unsigned *arrivals;
};

// A step's choices of experts, sorted by expert. Choice c is number c % K of token c / K.
struct ExpertLists {
    int per_token;  // K, the shared expert included
    int room;       // in each list: the most tokens in a step
    int *members;   // (E + 1, room) the choices that fell on each expert
    int *counts;    // (E + 1) how many those are
    int2 *groups;   // {expert, first member}: a tile's worth of members each
    int *n_groups;
};

struct Fp8Rows {      // a matmul's input, rounded to FP8: see part 6
    uint32_t *bytes;  // (T, cols)
    float *scales;    // (cols / 128, T)
};

struct NarrowRows {  // a matmul's input that came as F32: see narrow_rows
    __half *halves;  // (T, cols)
    float *units;    // (T)
};

struct InputScales {  // a Packing's: see part 7
    float *on_card;
    float unit;  // what a 1 among those stands for
};

struct Graph {  // a pass, recorded as a CUDA graph for batches of one size
    void (*pass)(void *);
    int n_tokens, n_spans, n_outputs;
    cudaGraphExec_t ready;
};

struct Gpu : Backend {
    // What it was opened for.
    Limits limits;
    int rotated;  // the width of all RoPE's tables together
    std::vector<FlashPlan> plans;

    // The card.
    int card;  // its number in this machine
    int sms, shared_per_sm;
    bool use_graphs, use_overlap, use_slabs;
    cudaStream_t stream;              // the queue of copies and kernels, which run in its order
    Error fault;                      // the first call that failed. Every later step reports it
    std::set<const void *> prepared;  // the kernels whose attributes are set
    std::vector<Graph> graphs;        // the most recently used last
    int64_t recordings;               // of graphs, so far. Each costs about as much as a step without one

    // Its memory.
    std::vector<void *> owned;
    char *slab;  // what is left of the latest
    size_t slab_bytes;

    // Its packed matrices.
    int largest_brick;                                  // in chunks, or 0 if it has none
    std::map<const float *, InputScales> input_scales;  // by their address on the host

    // The step that is running.
    const Batch *batch;
    GpuBatch sent;                    // it points into device_batch
    char *host_batch, *device_batch;  // the one buffer that is copied in
    size_t batch_bytes;
    Summary *host_summaries, *summaries;  // the one that is copied out
    const void *gated;                    // the last matmul's output, if it was an MLP's: see GATED_UNIT

    // The kernels' workspace.
    Scratch scratch;
    size_t scratch_bytes;
    Fp8Rows rounded;
    int rounded_cols;  // that it has room for
    NarrowRows narrowed;
    int narrowed_cols;    // that it has room for
    void *rotated_in;     // (T, cols) f16
    int rotated_in_cols;  // that it has room for
    ExpertLists lists;
    void *expert_intermediate;  // (T K, I)
    void *expert_out;           // (T K, C)
    Rows index_scores;          // (a few tokens, the longest context): see part 13
};

static bool has_fault(const Gpu *g) { return g->fault.message[0] != '\0'; }

static bool report_fault(const Gpu *g, Error *error) { return fail(error, "%s", g->fault.message); }

// Every call of the CUDA runtime goes through here, and the first to fail is remembered by name.
static bool succeeded(Gpu *g, cudaError_t status, const char *call) {
    if (status == cudaSuccess) return true;
    int name_length = (int)strcspn(call, "(");
    if (!has_fault(g)) error_set(&g->fault, "%.*s: %s", name_length, call, cudaGetErrorString(status));
    return false;
}
#define CUDA(g, call) succeeded(g, call, #call)

// Running out of memory, unlike other errors, leaves the card usable.
static bool found_room(Gpu *g, cudaError_t status, const char *call) {
    if (status != cudaErrorMemoryAllocation) return succeeded(g, status, call);
    cudaGetLastError();  // forgets it
    return false;
}

// Each thread of the host has a current card, to which its calls go. A process may have several backends, and
// any thread may use them, so every way in from outside a pass begins here.
static Gpu *select_card(Backend *b) {
    Gpu *g = (Gpu *)b;
    CUDA(g, cudaSetDevice(g->card));
    return g;
}

// A pass must not be cut short, since a graph may be half recorded. The note only saves time.
static void note_as_prepared(Gpu *g, const void *kernel) {
    try {
        g->prepared.insert(kernel);
    } catch (const std::bad_alloc &) {
        return;
    }
}

// Queues a kernel, as kernel<<<grid, threads, shared_bytes>>>(arguments) would.
template <class... Parameters, class... Arguments>
static void launch(Gpu *g, void (*kernel)(Parameters...), dim3 grid, int threads, int shared_bytes,
                   Arguments... arguments) {
    if (grid.x == 0) return;

    // All kernels divide an SM alike between shared memory and cache, so that any two can share one.
    const void *name = (const void *)kernel;
    if (!g->prepared.count(name)) {
        CUDA(g, cudaFuncSetAttribute(name, cudaFuncAttributePreferredSharedMemoryCarveout, 100));
        CUDA(g, cudaFuncSetAttribute(name, cudaFuncAttributeMaxDynamicSharedMemorySize, 99 << 10));
        if (!has_fault(g)) note_as_prepared(g, name);
    }

    cudaLaunchConfig_t config = {};
    config.gridDim = grid;
    config.blockDim = dim3(threads);
    config.dynamicSmemBytes = shared_bytes;
    config.stream = g->stream;

    // Ask for programmatic dependent launch: see let_next_start.
    cudaLaunchAttribute overlap = {};
    overlap.id = cudaLaunchAttributeProgrammaticStreamSerialization;
    overlap.val.programmaticStreamSerializationAllowed = 1;
    if (g->use_overlap) {
        config.attrs = &overlap;
        config.numAttrs = 1;
    }
    CUDA(g, cudaLaunchKernelEx(&config, kernel, arguments...));
}

static void gpu_memory(Backend *b, size_t *available, size_t *total) {
    Gpu *g = select_card(b);
    if (CUDA(g, cudaMemGetInfo(available, total))) return;
    *available = 0;
    *total = 0;
}

static void *ask_driver(Gpu *g, size_t bytes) {
    // Its place in the list comes first, so that it cannot be lost for want of one.
    void *&memory = g->owned.emplace_back();
    if (found_room(g, cudaMalloc(&memory, MAX(bytes, 1)), "cudaMalloc")) return memory;
    g->owned.pop_back();
    return NULL;
}

// The driver is slow to allocate and rounds up to 2 MB, and a model may have 64,000 small matrices. So small
// requests are cut from slabs.
static void *reserve(Gpu *g, size_t bytes) {
    const size_t SLAB = 32 << 20;
    if (!g->use_slabs || bytes >= SLAB / 8) return ask_driver(g, bytes);

    // Start a new slab if this one is too short.
    size_t cut = CEIL_DIV(bytes, 256) * 256;
    if (!g->slab || cut > g->slab_bytes) {
        char *slab = (char *)ask_driver(g, SLAB);
        if (!slab) return NULL;
        g->slab = slab;
        g->slab_bytes = SLAB;
    }

    void *memory = g->slab;
    g->slab += cut;
    g->slab_bytes -= cut;
    return memory;
}

static void *gpu_allocate(Backend *b, size_t bytes) {
    Gpu *g = select_card(b);
    void *memory = reserve(g, bytes);
    if (!memory) return NULL;
    if (!CUDA(g, cudaMemsetAsync(memory, 0, bytes, g->stream))) return NULL;
    return memory;
}

// The caller may free `host` at once, and the copy may read it at any time until it is done. So this waits.
static void gpu_write(Backend *b, void *to, const void *host, size_t bytes) {
    Gpu *g = select_card(b);
    CUDA(g, cudaMemcpyAsync(to, host, bytes, cudaMemcpyHostToDevice, g->stream));
    CUDA(g, cudaStreamSynchronize(g->stream));
}

// The host waits here for all that is in the queue.
static bool gpu_read(Backend *b, void *host, const void *from, size_t bytes) {
    Gpu *g = select_card(b);
    if (!CUDA(g, cudaMemcpyAsync(host, from, bytes, cudaMemcpyDeviceToHost, g->stream))) return false;
    return CUDA(g, cudaStreamSynchronize(g->stream));
}

// Tensor cores want both operands in one format, so BF16 and F32 weights become f16 as they are loaded. An
// f16 has more digits than a BF16, but far less range. So each matrix is divided by a power of two that
// brings its largest weight near the top of that range. Then a BF16 weight is exact unless it is a billion
// times smaller.
template <int BYTES>
static float unit_for_f16(const void *data, size_t count) {
    // Find the largest exponent field. Both formats have it in their top two bytes.
    int16_t largest = 90;
    for (size_t i = 0; i < count; i++) {
        uint16_t top;
        memcpy(&top, (const char *)data + (i + 1) * BYTES - 2, 2);
        int16_t exponent = (top >> 7) & 255;
        if (exponent == 255) exponent = 0;  // infinity and NaN do not count
        largest = MAX(largest, exponent);
    }

    // The field's bias is 127, and the largest weight is to be from 2^14 to 2^15.
    return ldexpf(1, largest - 127 - 14);
}

// to = gain * from, as f16. One thread for each weight. The bound is the copy from the host before it.
static __global__ void narrow_weights(__half *to, const void *from, Type type, float gain, int count) {
    begin_kernel();
    int i = (int)blockIdx.x * BLOCK + thread();
    if (i >= count) return;

    // A BF16 is the top half of an F32.
    uint32_t bits = type == F32 ? ((const uint32_t *)from)[i] : (uint32_t)((const uint16_t *)from)[i] << 16;
    float x;
    memcpy(&x, &bits, 4);
    to[i] = __float2half_rn(gain * x);
}

// Copies a matrix to the card, as FP8 or f16. Returns the scale that makes up for the division.
static float write_weights(Gpu *g, void *to, const Matrix *w) {
    size_t count = (size_t)w->rows * w->cols;
    size_t size = type_size(w->type);
    if (w->type == FP8 || w->type == F16) {
        gpu_write(g, to, w->data, count * size);
        return 1;
    }

    // Other types pass through the scratch memory, as many at a time as it holds.
    float unit = w->type == F32 ? unit_for_f16<4>(w->data, count) : unit_for_f16<2>(w->data, count);
    size_t most = g->scratch_bytes / size;
    for (size_t done = 0; done < count; done += most) {
        int n = (int)MIN(most, count - done);
        gpu_write(g, g->scratch.parts, (const char *)w->data + done * size, n * size);
        launch(g, narrow_weights, CEIL_DIV(n, BLOCK), BLOCK, 0, (__half *)to + done,
               (const void *)g->scratch.parts, w->type, 1 / unit, n);
    }
    return unit;
}

// An FP8 row has a scale s for each 128 columns. If p is the product of those columns with the input, the
// row's result is a sum, for which Horner's rule needs only one accumulator:
//
//     s0 p0 + s1 p1 + s2 p2  =  s2 (p2 + s1/s2 (p1 + s0/s1 p0))
//
// So each scale is stored beside its ratio to the next, and none may be quite 0.
constexpr int SCALE_COLS = 128;

struct Scale {
    float own, over_next;
};

static std::vector<Scale> chain_scales(const Matrix *w, float unit) {
    size_t across = CEIL_DIV(w->cols, w->block_cols);
    std::vector<Scale> scales(across * CEIL_DIV(w->rows, w->block_rows));
    for (size_t i = 0; i < scales.size(); i++) {
        float own = unit * (w->scales ? float_at(w->scales, F32, i) : 1);
        if (fabsf(own) < 1e-20f) own = 1e-20f;
        scales[i] = {.own = own, .over_next = 1};

        // This is the next of the scale to its left, if there is one.
        if (i % across > 0) scales[i - 1].over_next = scales[i - 1].own / own;
    }
    return scales;
}

DEVICE const Scale *scales_of_row(const Matrix &w, int row) {
    int across = w.block_cols < w.cols ? CEIL_DIV(w.cols, SCALE_COLS) : 1;
    return (const Scale *)w.scales + row / w.block_rows * across;
}

static bool report_no_room(const Gpu *g, size_t bytes, const char *advice, Error *error) {
    if (has_fault(g)) return report_fault(g, error);
    return fail(error, "%s has no room for %.1f MiB more of weights. Try %sa smaller model", g->name,
                (double)bytes / (1 << 20), advice);
}

static bool load_packed(Gpu *g, Matrix *w, Error *error);  // part 7

// On the card a matrix that is not packed is FP8 or f16, in the checkpoint's own order, and has Scales.
static bool gpu_load(Backend *b, Matrix *w, bool int8, Error *error) {
    Gpu *g = select_card(b);
    if (int8 || w->type == INT8) return fail(error, "a GPU does not run int8. Use --quantization fp8");
    if (w->cols % 16) return fail(error, "a GPU needs a multiple of 16 columns, not %d", w->cols);
    if (w->type == PACKED) return load_packed(g, w, error);
    if (w->scales && w->type != FP8) return fail(error, "on a GPU only FP8 matrices can have scales");

    // A matrix without scales gets one for the whole.
    if (!w->scales) {
        w->block_rows = w->rows;
        w->block_cols = w->cols;
    }
    if (w->block_cols != SCALE_COLS && w->block_cols < w->cols)
        return fail(error, "a GPU needs a scale for each 128 columns or for a whole row, not for each %d",
                    w->block_cols);

    // Find room.
    bool fp8 = w->type == FP8;
    size_t bytes = (size_t)w->rows * w->cols * (fp8 ? 1 : 2);
    size_t n_scales = (size_t)CEIL_DIV(w->rows, w->block_rows) * CEIL_DIV(w->cols, w->block_cols);
    void *data = reserve(g, bytes);
    void *scales = reserve(g, n_scales * sizeof(Scale));
    if (!data || !scales) return report_no_room(g, bytes, fp8 ? "" : "--quantization fp8, or ", error);

    // Copy it, and point the matrix at the copy.
    float unit = write_weights(g, data, w);
    gpu_write(g, scales, chain_scales(w, unit).data(), n_scales * sizeof(Scale));
    w->type = fp8 ? FP8 : F16;
    w->data = data;
    w->scales = (const float *)scales;
    if (has_fault(g)) return report_fault(g, error);
    return true;
}

// Kernels get a layer's structs by value. Their matrices' Packings are in the host's memory, and stay behind.
static void drop_packings(Linear *w) {
    for (Matrix &part : w->part) part.packing = NULL;
}

// ---- 4. Rows ----------------------------------------------------------------
// These kernels move a few kilobytes, so their bound is latency: the wait for a load to come back. A thread
// that waits for one load after another pays it each time. So here, and in the other small kernels, it starts
// all its loads before its first store.

// x[t] = table[the id of token t]        x (T, C), table (V, C)
//
// One thread for each channel of each token.
static __global__ void embed(Rows x, Matrix table, GpuBatch batch) {
    begin_kernel();
    int id = batch.tokens[blockIdx.x].id;
    int channel = (int)blockIdx.y * BLOCK + thread();
    if (channel >= table.cols) return;

    // Read the weight as an f16.
    size_t at = (size_t)id * table.cols + channel;
    bool fp8 = table.type == FP8;
    __half_raw weight;
    if (fp8) {
        weight.x = (uint16_t)widen(((const uint8_t *)table.data)[at]).x;
    } else {
        weight.x = ((const uint16_t *)table.data)[at];
    }

    float scale = (fp8 ? FP8_UNIT : 1) * scales_of_row(table, id)[channel / table.block_cols].own;
    row_of<float>(x, (int)blockIdx.x)[channel] = scale * __half2float(weight);
}

static void run_packed_embed(Gpu *g, Rows x, const Matrix *table);  // part 7

static void gpu_embed(Backend *b, Rows x, const Matrix *table) {
    Gpu *g = (Gpu *)b;
    if (table->type == PACKED) {
        run_packed_embed(g, x, table);
    } else {
        launch(g, embed, dim3(x.count, CEIL_DIV(x.width, BLOCK)), BLOCK, 0, x, *table, g->sent);
    }
}

constexpr int NORM_THREADS = 512;
constexpr int NORM_LOADS = 6;  // of four channels, by each thread

// RMSNorm: out[row] = weight x[from] / sqrt(mean(x[from]^2) + epsilon), where `from` is picks[row], or row.
// With ADDS, it is out[row] += that.
//
// One block for each row. It holds the whole row in its registers, and so reads it only once, and `out` may
// be x itself. A short row has only as many warps as it can use, and so only one load for each thread.
template <bool ADDS>
static __global__ void __launch_bounds__(NORM_THREADS, 2)
    norm_rows(Rows out, Rows x, const float *weight, const int *picks, float epsilon) {
    let_next_start();
    int row = (int)blockIdx.x;
    int fours = x.width / 4;
    const float4 *in = (const float4 *)row_of<float>(x, picks ? picks[row] : row);
    float4 *floats = (float4 *)row_of<float>(out, row);  // if `out` is F32

    // Fetch the weights while the matmul before is still adding to the residual stream.
    float4 y[NORM_LOADS];
    UNROLLED for (int j = 0; j < NORM_LOADS; j++) {
        int i = thread() + j * NORM_THREADS;
        y[j] = i < fours ? ((const float4 *)weight)[i] : float4();
    }
    await_previous();

    // Weigh the channels, and add up their squares.
    float squares = 0;
    UNROLLED for (int j = 0; j < NORM_LOADS; j++) {
        int i = thread() + j * NORM_THREADS;
        float4 four = i < fours ? in[i] : float4();
        squares = add_dot(squares, four, four);
        y[j] = y[j] * four;
    }
    squares = block_sum(squares, (float *)shared_memory());

    // Scale them, and perhaps add what is there.
    float scale = rsqrtf(squares / (float)x.width + epsilon);
    UNROLLED for (int j = 0; j < NORM_LOADS; j++) {
        int i = thread() + j * NORM_THREADS;
        y[j] = scale * y[j];
        if (ADDS && i < fours) y[j] = y[j] + floats[i];
    }

    // A row that is meant for the tensor cores is rounded to f16.
    UNROLLED for (int j = 0; j < NORM_LOADS; j++) {
        int i = thread() + j * NORM_THREADS;
        if (i < fours && out.type == F32) floats[i] = y[j];
        if (i < fours && out.type == F16) ((uint2 *)row_of<__half>(out, row))[i] = narrow(y[j]);
    }
}

template <bool ADDS>
static void run_norm(Gpu *g, Rows out, Rows x, const Norm *w, const int *picks) {
    int threads = MIN(CEIL_DIV(x.width / 4, 32) * 32, NORM_THREADS);
    launch(g, norm_rows<ADDS>, out.count, threads, 32 * sizeof(float), out, x, w->weight, picks, w->epsilon);
}

static void gpu_norm(Backend *b, Rows out, Rows x, const Norm *w, Pick pick) {
    Gpu *g = (Gpu *)b;
    const int *picks = NULL;
    if (pick == OUTPUT_ROWS) picks = g->sent.outputs;
    if (pick == SOURCE_ROWS) picks = g->sent.sources;
    run_norm<false>(g, out, x, w, picks);
}

static void gpu_add_norm(Backend *b, Rows x, Rows in, const Norm *w) {
    run_norm<true>((Gpu *)b, x, in, w, NULL);
}

// The next three have one thread for each channel of each row.
static dim3 by_channels(Rows x) { return dim3(x.count, CEIL_DIV(x.width, BLOCK)); }
DEVICE int own_channel() { return (int)blockIdx.y * BLOCK + thread(); }

// x *= factor; then, if there is a cap, x = cap tanh(x / cap)
static __global__ void scale_rows(Rows x, float factor, float cap) {
    begin_kernel();
    if (own_channel() >= x.width) return;
    float &value = row_of<float>(x, (int)blockIdx.x)[own_channel()];
    value = cap ? cap * tanhf(__fdividef(factor * value, cap)) : factor * value;
}

// x = 0. A memset would do the same, but only a kernel can overlap with its neighbours.
static __global__ void clear_rows(Rows x) {
    begin_kernel();
    if (own_channel() < x.width) row_of<float>(x, (int)blockIdx.x)[own_channel()] = 0;
}

// x = activation(x) * those columns of `factors` that begin at `column`
static __global__ void gate_rows(Rows x, Rows factors, int column, Activation activation) {
    begin_kernel();
    if (own_channel() >= x.width) return;
    float &value = row_of<float>(x, (int)blockIdx.x)[own_channel()];
    value = activate(value, activation) * row_of<float>(factors, (int)blockIdx.x)[column + own_channel()];
}

static void gpu_scale(Backend *b, Rows x, float factor, float cap) {
    launch((Gpu *)b, scale_rows, by_channels(x), BLOCK, 0, x, factor, cap);
}

static void gpu_clear(Backend *b, Rows x) { launch((Gpu *)b, clear_rows, by_channels(x), BLOCK, 0, x); }

static void gpu_gate(Backend *b, Rows x, Rows factors, int column, Activation activation) {
    launch((Gpu *)b, gate_rows, by_channels(x), BLOCK, 0, x, factors, column, activation);
}

// in[t] = about halves[t] * units[t]        in (T, cols) F32
//
// A few matmuls read what no norm has touched, such as the residual stream itself, which may lie far beyond
// the end of f16. So each row gets a unit in which its length is 1,024. One block for each row.
static __global__ void narrow_rows(NarrowRows out, Rows in) {
    begin_kernel();
    int row = (int)blockIdx.x;
    int fours = in.width / 4;
    const float4 *x = (const float4 *)row_of<float>(in, row);

    // Find the unit. It is never 0, to divide by it.
    float squares = 0;
    for (int i = thread(); i < fours; i += BLOCK) squares = add_dot(squares, x[i], x[i]);
    squares = block_sum(squares, (float *)shared_memory());
    float gain = 1024 * rsqrtf(fmaxf(squares, 1e-30f));
    if (thread() == 0) out.units[row] = __fdividef(1, gain);

    uint2 *halves = (uint2 *)out.halves + (size_t)row * fours;
    for (int i = thread(); i < fours; i += BLOCK) halves[i] = narrow(gain * x[i]);
}

// ---- 5. Matmul --------------------------------------------------------------
/* out[t][r] = W[r] . in[t] + bias[r]        out (T, rows), in (T, cols) f16, W (rows, cols) FP8 or f16
 *
 * The idea. A block multiplies a tile of weight rows by a tile of tokens, walking along the columns. The
 * weights are the mma's A and the tokens its B, so that 1 token costs the same as 8 and decoding needs no
 * kernel of its own. An FP8 weight stays one byte for nearly all of its way:
 *
 *              cp.async                  ldmatrix              widen                  mma
 *     memory  --------->  shared memory  -------->  registers  ----->  f16 fragments  --->  f32 sums
 *
 * The weights are never multiplied by their scales. The sums are, once in 128 columns: see Scale.
 *
 * The bound. Up to about 100 tokens it is memory, and what counts is the bytes on their way: an H100 needs
 * 18 KB for each SM (its bandwidth times its latency). So the loop is a software pipeline: all threads copy
 * columns into a ring of stages in shared memory, a few turns before the warps multiply them. If there are
 * too few tiles for all SMs, several blocks each take some of a tile's columns, which is called split-K.
 * `measure plan` (tests/cuda/measure.cu) works this out for real models. With more tokens the bound is the
 * tensor cores, and a larger tile gets more mmas from each fragment that it loads.
 *
 * The tile. Its rows are two strips, which fill rows g and g + 8 of each mma. Usually the second continues
 * the first. In an MLP they are the same rows of `gate` and of `up`, and a lane ends up with both factors of
 * activation(gate) * up. In the smallest tile, warp w makes rows 8 w to 8 w + 7 of each strip:
 *
 *                    turn 0     turn 1     turn 2            each turn fills one stage with 8 chunks
 *                 +----------+----------+----------+--       of each row: 128 columns of FP8
 *     strip 0     |          |          |          |         32 rows of W
 *     strip 1     |          |          |          |         32 rows of W
 *                 +----------+----------+----------+--
 *     tokens      |          |          |          |          8 rows of `in`
 *                 +----------+----------+----------+--
 *
 * The kernel is `matmul`, near the end of this part. Its steps come first, in their order. */

struct Tile {
    int rows, tokens;            // of a block
    int warp_rows, warp_tokens;  // of each of its warps
    int chunks;                  // of each weight row, in a stage
    int stages;                  // in the ring
    int blocks_per_sm;           // that the registers must allow: as many as an H100 has shared memory for
};

// clang-format off
constexpr Tile TILES[] = {
//   block      warp     chunks  stages  blocks
    { 64,   8,  16,  8,  8,      4,      5},  // few rows, so that most matrices have enough tiles unsplit
    { 64,  16,  16, 16,  8,      3,      5},
    {128,  32,  32, 32,  8,      3,      3},  // more rows, or reading the tokens would outweigh the weights
    {128,  64,  32, 64,  8,      3,      2},
    {256, 128,  64, 64,  4,      3,      1},  // as many sums as the registers hold
};
constexpr Tile FP8_TILE =
    {128, 128,  64, 32,  8,      3,      1};  // for part 6
constexpr Tile PACKED_TILES[] = {              // for part 7
    { 64,   8,  16,  8,  8,      3,      4},
    {128,  32,  16, 32,  8,      3,      2},
    {128,  64,  16, 64,  8,      2,      1},
};
// clang-format on

// A tile's size is its place in TILES. The others have the numbers before and after those.
constexpr int FP8_SIZE = -1;
constexpr int PACKED_SIZE = COUNT(TILES);

constexpr Tile tile_of(int size) {
    if (size == FP8_SIZE) return FP8_TILE;
    return size < PACKED_SIZE ? TILES[size] : PACKED_TILES[size - PACKED_SIZE];
}

// What follows from a Tile, as constants. The kernel is compiled once for each, which it calls S.
template <int SIZE>
struct TileShape {
    static constexpr int ROWS = tile_of(SIZE).rows;
    static constexpr int STRIP = ROWS / 2;
    static constexpr int TOKENS = tile_of(SIZE).tokens;
    static constexpr int CHUNKS = tile_of(SIZE).chunks;
    static constexpr int STAGES = tile_of(SIZE).stages;
    static constexpr int BLOCKS_PER_SM = tile_of(SIZE).blocks_per_sm;
    static constexpr bool TAKES_PACKED = SIZE >= PACKED_SIZE;

    // A warp's share of the tile is M x N mmas, each of 16 rows and 8 tokens.
    static constexpr int M = tile_of(SIZE).warp_rows / 16;
    static constexpr int N = tile_of(SIZE).warp_tokens / 8;
    static constexpr int ROW_WARPS = ROWS / (16 * M);
    static constexpr int TOKEN_WARPS = TOKENS / (8 * N);
    static constexpr int THREADS = 32 * ROW_WARPS * TOKEN_WARPS;

    using Sums = float4[M][N];  // the accumulators: a lane's fragment of each mma's C

    struct Stage {
        uint4 weights[ROWS * CHUNKS];
        uint4 tokens[TOKENS * 2 * CHUNKS];  // an f16 is twice as wide as an FP8
        float factors[ROWS];                // for `rescale`
    };

    DEVICE Stage *stage(int turn) { return (Stage *)shared_memory() + (unsigned)turn % STAGES; }
    DEVICE int first_token(int n) { return (warp() / ROW_WARPS * N + n) * 8; }  // of this warp's mma (m, n)
    DEVICE int first_row(int m) { return (warp() % ROW_WARPS * M + m) * 8; }    // in each strip
    DEVICE int row(int m) { return first_row(m) + lane() / 4; }                 // whose sums this lane holds
};

// What the kernel does with its finished sums. Doing it there saves another kernel, and a trip to memory.
enum Epilogue {
    STORE,  // out = W in
    ADD,    // out += W in
    GATE,   // out = activation(gate in) * (up in)
};

// The largest activations of a model are those between an MLP's two matmuls, and in some they pass 65,504,
// where f16 ends. So GATE stores them in this unit, and the next matmul multiplies its sums by it. That costs
// no digit of a value above 0.001, and moves a smaller one by at most 2^-21.
constexpr float GATED_UNIT = 16;

struct Gating {  // how an MLP joins its two products
    Activation activation;
    float limit, sharpness;  // of CLAMPED

    MEMBER float product(float gate, float up) const {
        if (activation != CLAMPED) return activate(gate, activation) * up;
        if (gate > limit) gate = limit;
        if (fabsf(up) > limit) up = copysignf(limit, up);
        return gate * sigmoid(sharpness * gate) * (up + 1);
    }
};

static __host__ __device__ Gating gating_of(const Mlp &w) {
    return {.activation = w.activation, .limit = w.limit, .sharpness = w.sharpness};
}

struct MatmulArgs {
    Rows out, in;
    Rows rotated_in;           // what a matrix with input_scales reads in place of `in`
    float in_unit;             // what a 1 in `in` stands for...
    const float *token_units;  // ...times one of these, (T), if `in` came as F32. Else NULL
    Epilogue epilogue;
    Linear w;           // unless there are experts
    const Mlp *mlps;    // their table, or NULL: gate_up for GATE, else down
    ExpertLists lists;  // and their tokens
    Scratch scratch;
    Gating gating;  // for GATE. An expert has its own

    // The rows of `out` that read one row of `in`. For experts' gate and up, those are a token's K choices.
    MEMBER int readers() const { return mlps && epilogue == GATE ? lists.per_token : 1; }
};

struct MatmulShare {      // what one block computes
    const Matrix *w[2];   // each strip's matrix
    int row[2];           // and its first row there
    int out_column;       // where that matrix's outputs begin
    int first, n_tokens;  // among `members`
    const int *members;   // an expert's list, or NULL for all tokens in order
    int begin, end;       // its columns
    const Mlp *expert;    // or NULL

    MEMBER int out_row(int token) const { return members ? members[first + token] : first + token; }
};

// Finds a block's share from its place in the grid. With experts there are spare blocks, which get false.
template <class S>
DEVICE bool find_share(MatmulShare &share, const MatmulArgs &args) {
    // blockIdx.x chooses the tokens, so that blocks which run together read the same weights.
    const Linear *w = &args.w;
    int count = args.out.count;
    share.first = (int)blockIdx.x * S::TOKENS;
    share.members = NULL;
    share.out_column = 0;
    share.expert = NULL;

    // With experts it chooses a group from the lists that `route` made, and so an expert (part 8).
    if (args.mlps) {
        await_previous();
        if ((int)blockIdx.x >= *args.lists.n_groups) return false;
        int2 group = args.lists.groups[blockIdx.x];
        int expert = group.x;
        w = args.epilogue == GATE ? &args.mlps[expert].gate_up : &args.mlps[expert].down;
        share.first = group.y;
        share.members = args.lists.members + expert * args.lists.room;
        share.expert = &args.mlps[expert];
        count = args.lists.counts[expert];
    }

    // blockIdx.y chooses the rows, counting through the Linear's parts. Each part starts a new tile.
    const Matrix *part = w->part;
    int gated = args.epilogue == GATE;
    int tile_rows = gated ? S::STRIP : S::ROWS;
    int row = (int)blockIdx.y * tile_rows;
    while (row >= part->rows) {
        if (gated || part == w->part + w->n_parts - 1) return false;
        row -= CEIL_DIV(part->rows, tile_rows) * tile_rows;
        share.out_column += part->rows;
        part++;
    }

    // The second strip is the same rows of `up`, or else the next rows of the same matrix.
    share.w[0] = part;
    share.w[1] = part + gated;
    share.row[0] = row;
    share.row[1] = gated ? row : row + S::STRIP;
    share.n_tokens = min(count - share.first, (int)S::TOKENS);

    // blockIdx.z chooses the columns, for split-K. The cuts fall where one scale ends and the next begins.
    unsigned n_scales = CEIL_DIV(part->cols, SCALE_COLS);
    share.begin = (int)(n_scales * blockIdx.z / gridDim.z) * SCALE_COLS;
    share.end = min((int)(n_scales * (blockIdx.z + 1) / gridDim.z) * SCALE_COLS, part->cols);
    return true;
}

// One thread's part in copying ROWS rows of CHUNKS chunks: the same chunk of every STRIDE-th row. So
// neighbouring threads read neighbouring chunks, which the memory serves together (coalescing). Rows and
// columns that do not exist become zeros, and cost no reading.
template <int ROWS, int CHUNKS, int THREADS>
struct Copier {
    static constexpr int STRIDE = THREADS / CHUNKS;
    static constexpr int COPIES = CEIL_DIV(ROWS, STRIDE);

    const uint4 *source;
    unsigned starts[COPIES];  // of its rows in the source, in chunks
    int n_rows;

    // Works out once where its rows are. Row i of the tile is row row_in_source(i) of `data`.
    template <class RowInSource>
    MEMBER void aim(const void *data, int row_chunks, int rows, RowInSource row_in_source) {
        source = (const uint4 *)data;
        n_rows = rows;
        UNROLLED for (int i = 0; i < COPIES; i++) {
            int row = thread() / CHUNKS + i * STRIDE;
            starts[i] = row < rows ? (unsigned)row_in_source(row) * row_chunks : 0;
        }
    }

    // Starts to copy each row's chunks from `first` on. Those from `end` on do not exist.
    MEMBER void copy(uint4 *tile, int first, int end) const {
        int row = thread() / CHUNKS;
        int chunk = thread() % CHUNKS;
        if (STRIDE > ROWS && row >= ROWS) return;  // there are more threads than chunks

        bool real = first + chunk < end;
        const uint4 *from = source + (real ? first + chunk : 0);
        UNROLLED for (int i = 0; i < COPIES; i++) {
            uint4 *to = chunk_at<CHUNKS>(tile, i * STRIDE, 0, row, chunk);
            copy_async(to, from + starts[i], real && row + i * STRIDE < n_rows);
        }
    }
};

// Fills the ring of stages. Every thread copies some of each stage's weights and tokens, and one row's scale.
template <class S, int BYTES>  // in a weight: 1 for FP8, 2 for f16
struct Pipeline {
    static constexpr int CHUNK_COLS = 16 / BYTES;
    static constexpr int STAGE_COLS = S::CHUNKS * CHUNK_COLS;

    Copier<S::STRIP, S::CHUNKS, S::THREADS> strips[2];
    Copier<S::TOKENS, STAGE_COLS / 8, S::THREADS> tokens;
    const Scale *scales;  // of this thread's row, or NULL
    bool by_block;        // else one scale serves the whole row
    unsigned begin, end;  // the block's columns

    MEMBER Pipeline(const MatmulArgs &args, const MatmulShare &share) : begin(share.begin), end(share.end) {
        // A strip's rows follow one another in its matrix.
        UNROLLED for (int s = 0; s < 2; s++) {
            const Matrix &w = *share.w[s];
            auto weight_row = [&](int i) { return share.row[s] + i; };
            strips[s].aim(w.data, w.cols / CHUNK_COLS, w.rows - share.row[s], weight_row);
        }

        // An expert's tokens are gathered from all over `in`.
        int readers = args.readers();
        auto token_row = [&](int i) { return share.out_row(i) / readers; };
        tokens.aim(args.in.data, args.in.width / 8, share.n_tokens, token_row);

        // Thread i fetches the scales of the tile's row i.
        bool in_first = thread() < S::STRIP;
        const Matrix &w = *(in_first ? share.w[0] : share.w[1]);
        int row = in_first ? share.row[0] + thread() : share.row[1] + thread() - S::STRIP;
        scales = thread() < S::ROWS && row < w.rows ? scales_of_row(w, row) : NULL;
        by_block = w.block_cols < w.cols;
    }

    MEMBER unsigned column(int turn) const { return begin + turn * STAGE_COLS; }
    MEMBER bool has(int turn) const { return column(turn) < end; }

    // Whether this is the last turn under its scale.
    MEMBER bool ends_scale(int turn) const {
        return !has(turn + 1) || (BYTES == 1 && column(turn + 1) % SCALE_COLS == 0);
    }

    MEMBER void copy_weights(int turn) const {
        if (!has(turn)) return;
        UNROLLED for (int s = 0; s < 2; s++) {
            uint4 *strip = S::stage(turn)->weights + s * S::STRIP * S::CHUNKS;
            strips[s].copy(strip, column(turn) / CHUNK_COLS, end / CHUNK_COLS);
        }

        // Horner's rule multiplies by the ratio to the next scale, and at the very end by the scale itself.
        if (!scales || !ends_scale(turn)) return;
        const Scale *scale = scales + (by_block ? column(turn) / SCALE_COLS : 0);
        copy_float_async(&S::stage(turn)->factors[thread()], has(turn + 1) ? &scale->over_next : &scale->own);
    }

    MEMBER void copy_tokens_and_commit(int turn) const {
        if (has(turn)) tokens.copy(S::stage(turn)->tokens, column(turn) / 8, end / 8);
        commit_copies();  // even if there were none: await_copies counts groups
    }
};

// Loads two chunks of eight rows of each strip. Words x and y come from the first chunk, of strips 0 and 1,
// and z and w from the second. For f16 that is exactly one fragment of A.
template <class S>
DEVICE uint4 load_weights(typename S::Stage *stage, int m, int chunk) {
    int strip = lane() / 8 % 2;
    int row = strip * S::STRIP + lane() % 8;
    return load_matrices(chunk_at<S::CHUNKS>(stage->weights, S::first_row(m), chunk, row, lane() / 16));
}

// sums += one stage's f16 weights times its tokens. It takes four chunks at a time, which are two mmas deep.
template <class S>
DEVICE void multiply_f16(typename S::Sums &sums, typename S::Stage *stage) {
    UNROLLED for (int chunk = 0; chunk < S::CHUNKS; chunk += 4) {
        // Load the fragments of A, for all of this warp's rows.
        uint4 a[S::M][2];
        UNROLLED for (int m = 0; m < S::M; m++) {
            a[m][0] = load_weights<S>(stage, m, chunk);
            a[m][1] = load_weights<S>(stage, m, chunk + 2);
        }

        // Each fragment of B, of eight tokens, meets them all.
        UNROLLED for (int n = 0; n < S::N; n++) {
            uint4 *row = chunk_at<S::CHUNKS>(stage->tokens, S::first_token(n), chunk, lane() % 8, lane() / 8);
            uint4 b = load_matrices(row);
            UNROLLED for (int m = 0; m < S::M; m++) mma(sums[m][n], a[m][0], b.x, b.y);
            UNROLLED for (int m = 0; m < S::M; m++) mma(sums[m][n], a[m][1], b.z, b.w);
        }
    }
}

// The same for FP8 weights, of which one chunk is one mma deep.
//
// ldmatrix knows only 16-bit cells. On FP8 bytes it gives lane 4 g + t the columns 4t to 4t+3 of a chunk,
// where the mma expects 2t, 2t+1, 2t+8 and 2t+9. But a dot product does not care about the order of its
// terms, so long as both sides agree. The lane takes the same four columns of its token, and the checkpoint
// needs no rearranging.
template <class S>
DEVICE void multiply_fp8(typename S::Sums &sums, typename S::Stage *stage) {
    int g = lane() / 4;
    int t = lane() % 4;
    uint4 bytes[S::M];

    UNROLLED for (int chunk = 0; chunk < S::CHUNKS; chunk++) {
        // Widen four bytes of each strip into a fragment of A. One load brings the bytes for two chunks.
        bool even = chunk % 2 == 0;
        uint4 a[S::M];
        UNROLLED for (int m = 0; m < S::M; m++) {
            if (even) bytes[m] = load_weights<S>(stage, m, chunk);
            uint2 strip0 = widen(even ? bytes[m].x : bytes[m].z);
            uint2 strip1 = widen(even ? bytes[m].y : bytes[m].w);
            a[m] = make_uint4(strip0.x, strip1.x, strip0.y, strip1.y);
        }

        // The fragment of B is columns 4t to 4t+3 of token g: half of a chunk of f16.
        UNROLLED for (int n = 0; n < S::N; n++) {
            uint4 *eight = chunk_at<2 * S::CHUNKS>(stage->tokens, S::first_token(n), 2 * chunk, g, t / 2);
            uint2 b = ((uint2 *)eight)[t % 2];
            UNROLLED for (int m = 0; m < S::M; m++) mma(sums[m][n], a[m], b.x, b.y);
        }
    }
}

// One step of Horner's rule: each row's sums are multiplied by that row's factor. See Scale.
template <class S>
DEVICE void rescale(typename S::Sums &sums, const float *factors) {
    UNROLLED for (int m = 0; m < S::M; m++) {
        float strip0 = factors[S::row(m)];
        float strip1 = factors[S::STRIP + S::row(m)];
        UNROLLED for (int n = 0; n < S::N; n++) {
            sums[m][n] = make_float4(strip0, strip0, strip1, strip1) * sums[m][n];
        }
    }
}

// The main loop: sums = the block's weights times its tokens, over all of its columns.
template <class S, int BYTES>
DEVICE void accumulate(typename S::Sums &sums, const MatmulArgs &args, const MatmulShare &share) {
    constexpr int AHEAD = S::STAGES - 1;
    Pipeline<S, BYTES> pipeline(args, share);

    // Fill all stages but one. The weights can set out while the kernel before is still making the tokens.
    for (int turn = 0; turn < AHEAD; turn++) pipeline.copy_weights(turn);
    await_previous();
    for (int turn = 0; turn < AHEAD; turn++) pipeline.copy_tokens_and_commit(turn);

    for (int turn = 0; pipeline.has(turn); turn++) {
        // After this barrier all of this turn's copies are here, and nobody still reads the last turn's.
        await_copies<AHEAD - 1>();
        __syncthreads();

        // So the last turn's stage is free to be filled again.
        pipeline.copy_weights(turn + AHEAD);
        pipeline.copy_tokens_and_commit(turn + AHEAD);

        // While those copies are under way, multiply.
        if (BYTES == 1) {
            multiply_fp8<S>(sums, S::stage(turn));
        } else {
            multiply_f16<S>(sums, S::stage(turn));
        }
        if (pipeline.ends_scale(turn)) rescale<S>(sums, S::stage(turn)->factors);
    }
}

// The reduction of split-K: adds up the blocks that share a tile. True in the one block that has the total.
template <class S>
DEVICE bool join_splits(typename S::Sums &sums, Scratch scratch, int n_tokens) {
    constexpr int PART = S::M * S::N * S::THREADS;  // float4s from each block
    size_t tile = blockIdx.y * gridDim.x + blockIdx.x;
    float4 *parts = scratch.parts + tile * gridDim.z * PART + thread();  // (splits, M N, THREADS)

    // Every block hands in its sums, but for the mmas past the last token. A prompt has few of those.
    auto real = [&](int i) { return S::TOKENS > 64 || S::first_token(i % S::N) < n_tokens; };
    UNROLLED for (int i = 0; i < S::M * S::N; i++) {
        float4 &sum = sums[i / S::N][i % S::N];
        if (real(i)) parts[blockIdx.z * PART + i * S::THREADS] = sum;
        sum = float4();
    }
    if (!last_to_arrive(scratch.arrivals + tile, (int)gridDim.z)) return false;

    // The last adds them in the order of their columns, so the bits do not depend on which was last.
    for (unsigned split = 0; split < gridDim.z; split++) {
        UNROLLED for (int i = 0; i < S::M * S::N; i++) {
            float4 &sum = sums[i / S::N][i % S::N];
            sum = sum + (real(i) ? parts[split * PART + i * S::THREADS] : float4());
        }
    }
    return true;
}

// Each output has one writer, so the atomic addition changes no order. It just need not wait for a load.
DEVICE void put(float *to, float value, Epilogue epilogue) {
    if (epilogue == ADD) {
        atomicAdd(to, value);
    } else {
        *to = value;
    }
}

// The epilogue. Of each mma, a lane has two tokens in one row of each strip. The sums count in `unit`s.
template <class S>
DEVICE void store_sums(const typename S::Sums &sums, float unit, const MatmulArgs &args,
                       const MatmulShare &share) {
    // Load the activation and all the biases before the first store.
    Gating gating = share.expert ? gating_of(*share.expert) : args.gating;
    int rows = share.w[0]->rows;
    float bias[S::M][2];
    UNROLLED for (int i = 0; i < 2 * S::M; i++) {
        int m = i / 2;
        int strip = i % 2;
        const float *biases = share.w[strip]->bias;
        bias[m][strip] = biases ? biases[min(share.row[strip] + S::row(m), rows - 1)] : 0;
    }

    // Go through this lane's tokens. The tile may reach past the last token, and past the last row.
    UNROLLED for (int i = 0; i < 2 * S::N; i++) {
        int n = i / 2;
        int odd = i % 2;
        int token = S::first_token(n) + lane() % 4 * 2 + odd;
        if (token >= share.n_tokens) continue;
        size_t start = (size_t)share.out_row(token) * args.out.width + share.out_column;
        float own_unit = args.token_units ? unit * args.token_units[share.first + token] : unit;

        UNROLLED for (int m = 0; m < S::M; m++) {
            int row0 = share.row[0] + S::row(m);
            int row1 = share.row[1] + S::row(m);
            float y0 = own_unit * (odd ? sums[m][n].y : sums[m][n].x) + bias[m][0];
            float y1 = own_unit * (odd ? sums[m][n].w : sums[m][n].z) + bias[m][1];

            // In an MLP, y0 is the gate and y1 is up. Their product is the next matmul's input, and so f16.
            if (args.epilogue == GATE) {
                float product = gating.product(y0, y1);
                if (row0 < rows) ((__half *)args.out.data)[start + row0] = narrow(product / GATED_UNIT);
            } else {
                if (row0 < rows) put((float *)args.out.data + start + row0, y0, args.epilogue);
                if (row1 < rows) put((float *)args.out.data + start + row1, y1, args.epilogue);
            }
        }
    }
}

template <class S>
DEVICE void accumulate_packed(typename S::Sums &sums, const MatmulArgs &args,
                              const MatmulShare &share);  // part 7

// The grid is (tiles of tokens, tiles of rows, splits of the columns).
template <class S>
static __global__ void __launch_bounds__(S::THREADS, S::BLOCKS_PER_SM)
    matmul(const __grid_constant__ MatmulArgs args) {
    let_next_start();
    MatmulShare share;
    if (!find_share<S>(share, args)) return;

    // Multiply. The parts of a Linear may differ in type, so each block looks at its own.
    typename S::Sums sums = {};
    if (share.w[0]->type != share.w[1]->type) {
        await_previous();  // see below
    } else if (share.w[0]->type == FP8) {
        accumulate<S, 1>(sums, args, share);
    } else if (!S::TAKES_PACKED || share.w[0]->type == F16) {
        accumulate<S, 2>(sums, args, share);
    } else if constexpr (S::TAKES_PACKED) {
        accumulate_packed<S>(sums, args, share);
    }

    // Find the share again, since the main loop had no registers to keep it in. It cannot fail now, but
    // without the test the compiler would keep the old share for that case.
    if (!find_share<S>(share, args)) return;

    // Of the blocks that split a tile, only one goes on.
    if (gridDim.z > 1) {
        if (!join_splits<S>(sums, args.scratch, share.n_tokens)) return;
    }

    // Make up for `widen`, and for the input's unit. The host cannot see whether an expert's gate and up
    // differ in type. If they do, nothing was multiplied, and NaN makes that known.
    float unit = args.in_unit * (share.w[0]->type == FP8 ? FP8_UNIT : 1);
    store_sums<S>(sums, share.w[0]->type == share.w[1]->type ? unit : NAN, args, share);
}

// The smallest tile that holds the tokens. But the largest pays only when there are several to fill.
static int tile_for(int tokens) {
    int largest = COUNT(TILES) - 1;
    if (tokens > 2 * TILES[largest].tokens) return largest;

    int size = 0;
    while (size < largest - 1 && TILES[size].tokens < tokens) size++;
    return size;
}

// The same among the tiles that take packed weights too.
static int packed_tile_for(int tokens) {
    int size = 0;
    while (size < (int)COUNT(PACKED_TILES) - 1 && PACKED_TILES[size].tokens < tokens) size++;
    return PACKED_SIZE + size;
}

static int shared_bytes_of(Tile t) {
    int stage = (t.rows + 2 * t.tokens) * t.chunks * 16 + t.rows * 4;  // weights and tokens; factors
    return t.stages * stage;
}

static int bytes_in_flight(Tile t) { return (t.stages - 1) * t.rows * t.chunks * 16; }  // of weights

// The occupancy: how many blocks one SM runs at once. The system adds 1 KB of shared memory to each.
static int blocks_that_fit(const Gpu *g, Tile t) {
    int by_shared_memory = g->shared_per_sm / (shared_bytes_of(t) + 1024);
    return MAX(MIN(by_shared_memory, t.blocks_per_sm), 1);
}

// Chooses the split-K.
static dim3 plan_grid(const Gpu *g, Tile t, int token_tiles, int row_tiles, int cols) {
    // Each SM should have 64 KB in flight, a few times what it needs. But all blocks must still run at once.
    int wanted_per_sm = CEIL_DIV(64 << 10, bytes_in_flight(t));
    int blocks = g->sms * MIN(wanted_per_sm, blocks_that_fit(g, t));

    // Split the tiles into that many blocks, so long as each keeps at least 512 columns.
    int tiles = MAX(token_tiles * row_tiles, 1);
    int splits = MIN(blocks / tiles, cols / 512);

    // One block adds up all of a tile's parts while the rest of the card waits. So once every SM has work,
    // those parts may come to 128 KB at most. That halves the splits of some matrices at 33 to 64 tokens.
    int quickly_joined = (128 << 10) / (t.rows * t.tokens * (int)sizeof(float));
    splits = MIN(splits, MAX(quickly_joined, g->sms / tiles));
    return dim3(token_tiles, row_tiles, MAX(splits, 1));
}

static dim3 plan_linear(const Gpu *g, Tile t, const Linear *w, int tokens, Epilogue epilogue) {
    int row_tiles = 0;
    if (epilogue == GATE) {
        row_tiles = CEIL_DIV(w->part[0].rows, t.rows / 2);  // a tile has one strip of each matrix
    } else {
        for (int i = 0; i < w->n_parts; i++) row_tiles += CEIL_DIV(w->part[i].rows, t.rows);
    }
    return plan_grid(g, t, CEIL_DIV(tokens, t.tokens), row_tiles, w->part[0].cols);
}

// All the arguments but the weights.
static MatmulArgs matmul_args(const Gpu *g, Rows out, Rows in, Epilogue epilogue) {
    MatmulArgs args = {};
    args.out = out;
    args.in = in;
    args.in_unit = 1;
    args.epilogue = epilogue;
    args.scratch = g->scratch;
    return args;
}

// From parts 6 and 7.
static void run_fp8_parts(Gpu *g, MatmulArgs *args);
static void rotate_into(Gpu *g, void *room, MatmulArgs *args, int part, const Candidate *choices);
static void launch_packed_matmul(Gpu *g, const MatmulArgs &args, int size, dim3 grid);

static void launch_matmul(Gpu *g, const MatmulArgs &args, int size, dim3 grid) {
    if (size >= PACKED_SIZE) return launch_packed_matmul(g, args, size, grid);

    static void (*const kernels[])(MatmulArgs) = {
        matmul<TileShape<0>>, matmul<TileShape<1>>, matmul<TileShape<2>>,
        matmul<TileShape<3>>, matmul<TileShape<4>>,
    };
    Tile t = TILES[size];
    int warps = (t.rows / t.warp_rows) * (t.tokens / t.warp_tokens);
    launch(g, kernels[size], grid, 32 * warps, shared_bytes_of(t), args);
}

// Gives a matmul an f16 copy of its F32 input.
static bool narrow_input(Gpu *g, MatmulArgs *args) {
    if (args->in.width > g->narrowed_cols)
        return fail(&g->fault, "a matmul of an F32 input that it was not opened for");

    launch(g, narrow_rows, args->in.count, BLOCK, 32 * sizeof(float), g->narrowed, args->in);
    args->in.data = g->narrowed.halves;
    args->in.type = F16;
    args->token_units = g->narrowed.units;
    return true;
}

static void run_linear(Gpu *g, Rows out, Rows in, const Linear *w, Epilogue epilogue, Gating gating) {
    MatmulArgs args = matmul_args(g, out, in, epilogue);
    args.w = *w;
    args.gating = gating;
    if (in.type == F32 && !narrow_input(g, &args)) return;

    // An MLP's second matmul comes straight after its first.
    if (in.data == g->gated) args.in_unit = GATED_UNIT;
    g->gated = epilogue == GATE ? out.data : NULL;

    // In a long prompt another kernel may take some of the parts, or all.
    if (g->fp8_prompts) run_fp8_parts(g, &args);
    if (args.w.n_parts == 0) return;

    // A packed part needs other tiles, and perhaps a rotated input, which all such parts share.
    int size = tile_for(out.count);
    int rotated_part = -1;
    for (int i = 0; i < args.w.n_parts; i++) {
        const Matrix &part = args.w.part[i];
        if (part.type != PACKED) continue;
        size = packed_tile_for(out.count);
        if (part.packing->input_scales) rotated_part = i;
    }
    drop_packings(&args.w);
    if (rotated_part >= 0) rotate_into(g, g->rotated_in, &args, rotated_part, NULL);

    launch_matmul(g, args, size, plan_linear(g, tile_of(size), &args.w, out.count, epilogue));
}

template <Epilogue EPILOGUE>  // STORE or ADD, which use no activation
static void gpu_matmul(Backend *b, Rows out, Rows in, const Linear *w) {
    run_linear((Gpu *)b, out, in, w, EPILOGUE, {});
}

static void gpu_matmul_gated(Backend *b, Rows out, Rows in, const Mlp *w) {
    Gpu *g = (Gpu *)b;
    if (w->gate_up.part[0].type != w->gate_up.part[1].type) {
        error_set(&g->fault,
                  "on a GPU an MLP's gate and up matrices must both be FP8, both packed, or neither");
        return;
    }
    run_linear(g, out, in, &w->gate_up, GATE, gating_of(*w));
}

// ---- 6. FP8 x FP8 -----------------------------------------------------------
/* The same product for a long prompt, on a card whose tensor cores are twice as fast in FP8 as in f16.
 *
 * The idea. Round the activations to FP8 too, with a scale for each token and 128 columns. Then ldmatrix
 * gives both operands just as the mma wants them, and nothing is widened. The price is exactness: a product
 * moves by about 3% of its typical size, where f16 moves it by 0.02%. So it has a switch.
 *
 * On sm_89 the mma keeps only about 13 bits of a sum, so a long chain of mmas would lose its small terms,
 * and Horner's rule will not do. Each chain is four mmas long, starts from zero, and is then added to the
 * real sum in f32. That is also where both scales come in:
 *
 *     sum += weight's scale * token's scale * (128 columns of W . the same 128 of the token)
 *
 * The tile. 128 rows by 128 tokens, in the strips and the ring of part 5. A stage is the 128 columns under
 * one scale. Each of eight warps has 64 rows by 32 tokens, and holds a whole stage of its rows in registers.
 *
 * The bound. The tensor cores: a turn is 64 mmas for each warp, beside 24 loads of fragments. */

constexpr int FEWEST_FP8_TOKENS = 257;  // a shorter step keeps its activations in f16

// in[t][c] = about bytes[t][c] * scales[c / 128][t]        in (T, cols) f16
//
// One warp for each 128 columns of each token, and four columns for each lane. The bound is memory.
static __global__ void round_rows(Fp8Rows out, Rows in) {
    begin_kernel();
    int token = (int)blockIdx.x;
    int group = (int)blockIdx.y * (BLOCK / 32) + warp();
    int four = group * 32 + lane();
    int fours = in.width / 4;

    // Find the group's largest value. A NaN does not count, and stays a NaN in FP8.
    uint2 halves = four < fours ? ((const uint2 *)row_of<__half>(in, token))[four] : uint2();
    float2 low = unpack(halves.x);
    float2 high = unpack(halves.y);
    float largest = fmaxf(fmaxf(fabsf(low.x), fabsf(low.y)), fmaxf(fabsf(high.x), fabsf(high.y)));
    largest = lanes_max(fmaxf(largest, 1e-10f));  // never 0, to divide by it
    if (four >= fours) return;

    // That becomes the largest FP8.
    float gain = LARGEST_FP8 / largest;
    uint32_t bytes = pack_fp8(gain * low.x, gain * low.y) | pack_fp8(gain * high.x, gain * high.y) << 16;
    out.bytes[(size_t)token * fours + four] = bytes;
    if (lane() == 0) out.scales[group * in.count + token] = largest / LARGEST_FP8;
}

struct Fp8Shape : TileShape<FP8_SIZE> {
    struct Stage {
        uint4 weights[ROWS * CHUNKS];
        uint4 tokens[TOKENS * CHUNKS];
        float scales[ROWS + TOKENS];  // each thread fetches one
    };
    static_assert(THREADS == ROWS + TOKENS && CHUNKS * 16 == SCALE_COLS);

    DEVICE Stage *stage(int turn) { return (Stage *)shared_memory() + (unsigned)turn % STAGES; }
};

// Fills the ring of stages, as Pipeline does.
struct Fp8Pipeline {
    using S = Fp8Shape;

    Copier<S::STRIP, S::CHUNKS, S::THREADS> strips[2];
    Copier<S::TOKENS, S::CHUNKS, S::THREADS> tokens;
    const float *scales;  // of this thread's row or token
    int scale_stride;     // from one 128 columns to the next
    int begin, end;       // the block's columns

    MEMBER Fp8Pipeline(const MatmulArgs &args, const MatmulShare &share, Fp8Rows in)
        : begin(share.begin), end(share.end) {
        int row_chunks = args.in.width / 16;
        UNROLLED for (int s = 0; s < 2; s++) {
            auto weight_row = [&](int i) { return share.row[s] + i; };
            strips[s].aim(share.w[s]->data, row_chunks, share.w[s]->rows - share.row[s], weight_row);
        }
        tokens.aim(in.bytes, row_chunks, share.n_tokens, [&](int i) { return share.first + i; });

        // The first threads fetch the rows' scales, and the others the tokens'. Past the last, any will do.
        if (thread() < S::ROWS) {
            bool in_first = thread() < S::STRIP;
            const Matrix &w = *(in_first ? share.w[0] : share.w[1]);
            int row = (in_first ? share.row[0] : share.row[1]) + thread() % S::STRIP;
            scales = &scales_of_row(w, min(row, w.rows - 1))->own;
            scale_stride = w.block_cols < w.cols ? sizeof(Scale) / sizeof(float) : 0;
        } else {
            scales = in.scales + share.first + min(thread() - S::ROWS, share.n_tokens - 1);
            scale_stride = args.in.count;
        }
    }

    MEMBER int column(int turn) const { return begin + turn * SCALE_COLS; }
    MEMBER bool has(int turn) const { return column(turn) < end; }

    MEMBER void copy_and_commit(int turn) const {
        if (has(turn)) {
            S::Stage *stage = S::stage(turn);
            strips[0].copy(stage->weights, column(turn) / 16, end / 16);
            strips[1].copy(stage->weights + S::STRIP * S::CHUNKS, column(turn) / 16, end / 16);
            tokens.copy(stage->tokens, column(turn) / 16, end / 16);
            copy_float_async(&stage->scales[thread()], scales + column(turn) / SCALE_COLS * scale_stride);
        }
        commit_copies();
    }
};

// sums += one stage's weights times its tokens, times both their scales.
DEVICE void multiply_both_fp8(Fp8Shape::Sums &sums, Fp8Shape::Stage *stage) {
    using S = Fp8Shape;

    // Load all of this warp's rows, and their scales. Two chunks are one mma deep.
    uint4 a[S::M][4];
    float4 row_scales[S::M];  // in the order of a fragment of C
    UNROLLED for (int m = 0; m < S::M; m++) {
        UNROLLED for (int k = 0; k < 4; k++) a[m][k] = load_weights<S>(stage, m, 2 * k);
        float strip0 = stage->scales[S::row(m)];
        float strip1 = stage->scales[S::STRIP + S::row(m)];
        row_scales[m] = make_float4(strip0, strip0, strip1, strip1);
    }

    UNROLLED for (int n = 0; n < S::N; n++) {
        // Eight tokens meet them all, in short chains that start from zero.
        float4 chain[S::M] = {};
        UNROLLED for (int k = 0; k < 4; k += 2) {
            uint4 *row = chunk_at<S::CHUNKS>(stage->tokens, S::first_token(n), 2 * k, lane() % 8, lane() / 8);
            uint4 b = load_matrices(row);
            UNROLLED for (int m = 0; m < S::M; m++) mma_fp8(chain[m], a[m][k], b.x, b.y);
            UNROLLED for (int m = 0; m < S::M; m++) mma_fp8(chain[m], a[m][k + 1], b.z, b.w);
        }

        // Scale the chains, and add them in full precision. A lane has two of the tokens.
        float2 two = ((const float2 *)&stage->scales[S::ROWS + S::first_token(n)])[lane() % 4];
        float4 token_scales = make_float4(two.x, two.y, two.x, two.y);
        UNROLLED for (int m = 0; m < S::M; m++) {
            sums[m][n] = sums[m][n] + row_scales[m] * token_scales * chain[m];
        }
    }
}

// The grid is that of `matmul`, and so are the steps before and after the main loop.
static __global__ void __launch_bounds__(Fp8Shape::THREADS, Fp8Shape::BLOCKS_PER_SM)
    matmul_fp8(const __grid_constant__ MatmulArgs args, Fp8Rows in) {
    using S = Fp8Shape;
    constexpr int AHEAD = S::STAGES - 1;
    begin_kernel();
    MatmulShare share;
    if (!find_share<S>(share, args)) return;

    // Fill all stages but one. Each turn then refills the stage that the last turn used, and multiplies.
    Fp8Pipeline pipeline(args, share, in);
    S::Sums sums = {};
    for (int turn = 0; turn < AHEAD; turn++) pipeline.copy_and_commit(turn);
    for (int turn = 0; pipeline.has(turn); turn++) {
        await_copies<AHEAD - 1>();
        __syncthreads();
        pipeline.copy_and_commit(turn + AHEAD);
        multiply_both_fp8(sums, S::stage(turn));
    }

    if (gridDim.z > 1) {
        if (!join_splits<S>(sums, args.scratch, share.n_tokens)) return;
    }
    store_sums<S>(sums, args.in_unit, args, share);
}

// Runs the FP8 parts that a Linear begins with, if the step is long, and takes them out of `args`.
// Checkpoints often leave the last few rows of DeltaNet's input in 16 bits.
static void run_fp8_parts(Gpu *g, MatmulArgs *args) {
    Rows in = args->in;
    Linear *w = &args->w;
    int n = 0;
    while (n < w->n_parts && w->part[n].type == FP8) n++;
    if (n == 0 || in.count < FEWEST_FP8_TOKENS || in.width > g->rounded_cols) return;

    // Round the tokens, and multiply.
    MatmulArgs own = *args;
    drop_packings(&own.w);
    own.w.n_parts = n;
    dim3 grid = plan_linear(g, FP8_TILE, &own.w, in.count, own.epilogue);
    launch(g, round_rows, dim3(in.count, CEIL_DIV(in.width, 4 * BLOCK)), BLOCK, 0, g->rounded, in);
    launch(g, matmul_fp8, grid, Fp8Shape::THREADS, Fp8Shape::STAGES * sizeof(Fp8Shape::Stage), own,
           g->rounded);

    // The other parts move to the front, and their outputs begin after these.
    w->n_parts -= n;
    if (w->n_parts == 0) return;
    for (int i = 0; i < n; i++) args->out.data = (float *)args->out.data + w->part[i].rows;
    for (int i = 0; i < w->n_parts; i++) w->part[i] = w->part[n + i];
}

// ---- 7. Packed weights ------------------------------------------------------
/* The same product for weights of 4 to 8 bits, in any of the forms that lib/packed.h describes.
 *
 * The idea. As with FP8, a weight keeps its few bits until it is in a register. But a scale may serve only 16
 * columns, which is too few to leave it to the sums. So a lane makes the true weights, two at a time:
 *
 *             cp.async                  masks             0x6400 | code            - zero, * scale, - min
 *     memory ---------> shared memory --------> bytes ----------------> f16 codes -----------------------> A
 *
 * That rounds a weight by about 2^-10 of the largest in its group, where a code of 8 bits has already moved
 * it by 2^-8. The range of f16 is no limit, since each row counts in a unit of its own, which is an f32.
 *
 * The tile. The strips and the ring are those of part 5, and each warp has 8 rows of each strip. Loading cuts
 * a matrix into bricks of 8 rows by 128 columns, and in each turn a warp takes one brick from each strip. The
 * order of a dot product's terms is free, so lane 4 g + t has the columns 32 t to 32 t + 31 of row g. Those
 * are one group, or two, so it has a scale to work out only once or twice in eight mmas. A brick is:
 *
 *     | the codes' low 4 bits | bit 4 | bit 5 | ... | scales | mins | steps | min_steps |
 *       a chunk for each lane   a word for each lane   f16             bytes
 *
 * It lacks what its format lacks. A span of 256 has its scale in two bricks, so that Q4_K's 4.5 bits become
 * 4.75. The form is not a template's argument but data, and a whole warp takes the same branches on it.
 *
 * The bound. In decoding it is memory, if the widening keeps up: about 30 instructions for each mma of 4
 * bits, where an H100 has time for 40 and a card with GDDR memory for over 100. In a prompt it is the tensor
 * cores, or on the largest cards the loads of the tokens from shared memory. */

constexpr int BRICK_ROWS = 8;
constexpr int BRICK_COLS = SCALE_COLS;  // so split-K cuts between bricks
constexpr int MOST_BRICK_CHUNKS = 96;   // 8 bits, and six bytes for each 16 weights, come to 88

constexpr uint32_t LOW_NIBBLES = 0x0f0f0f0f;
constexpr uint32_t LOW_BITS = 0x01010101;

// What the `data` of a PACKED matrix points at, on the card.
struct alignas(16) Bricks {
    uint4 table;  // a byte for each code: its value + 128
    int has_table, bits;
    uint32_t bias;  // two f16: see widen_codes
    int chunks;     // in a brick

    int scales, mins, steps, min_steps;  // where each begins in a brick, in bytes, or 0 if it has none
    int group_shift, span_shift;         // their sizes within a brick, as powers of two

    int across;                 // the bricks in a row
    const uint4 *data;          // (rows / 8, across, chunks)
    const float *row_units;     // (rows)
    const float *input_scales;  // (cols), or NULL

    MEMBER const uint4 *brick(int row, int column) const {
        return data + ((size_t)(row / BRICK_ROWS) * across + column / BRICK_COLS) * chunks;
    }
};

DEVICE const Bricks &bricks_of(const Matrix &w) { return *(const Bricks *)w.data; }

// All of a Bricks but its pointers.
static Bricks plan_bricks(const Packing *p) {
    Bricks form = {};
    form.bits = p->bits;
    form.across = CEIL_DIV(p->cols, BRICK_COLS);
    form.group_shift = __builtin_ctz(MIN(p->group, BRICK_COLS));
    form.span_shift = __builtin_ctz(MIN(p->span, BRICK_COLS));

    // A table's values are made positive, and so have a zero too.
    form.has_table = p->table != NULL;
    for (int i = 0; p->table && i < 16; i++) ((uint8_t *)&form.table)[i] = (uint8_t)(p->table[i] + 128);
    form.bias = 0x10001u * to_f16(-1024.0f - (float)(p->table ? 128 : p->zero));

    // The arrays follow the codes.
    int weights = BRICK_ROWS * BRICK_COLS;
    int bytes = weights * p->bits / 8;
    auto place = [&](bool present, int size) {
        if (!present) return 0;
        bytes += size;
        return bytes - size;
    };
    form.scales = place(true, 2 * weights >> form.span_shift);
    form.mins = place(p->has_mins, 2 * weights >> form.span_shift);
    form.steps = place(p->has_steps, weights >> form.group_shift);
    form.min_steps = place(p->has_min_steps, weights >> form.group_shift);
    form.chunks = CEIL_DIV(bytes, 16);
    return form;
}

// A power of two, in which no weight that row r could have is above 2^15.
static double unit_for_row(const Packing *p, PackedRows rows, int r) {
    double largest = 0;
    for (int i = r * packed_spans(p); i < (r + 1) * packed_spans(p); i++) {
        double scale = fabs((double)rows.scales[i]) * (p->has_steps ? 128 : 1);
        double min = fabs((double)rows.mins[i]) * (p->has_min_steps ? 255 : 1);
        if (std::isfinite(scale + min)) largest = MAX(largest, 128 * scale + min);
    }

    int exponent;
    frexp(largest, &exponent);
    return ldexp(1, exponent - 15);
}

// Puts a lane's 32 codes in their brick. They come as 8 words of 4 bytes. Two such words share a word of low
// nibbles, and each higher bit of word i goes to bit i of its byte. So masks alone take them apart again.
static void lay_codes(uint32_t *brick, int lane, const uint32_t (&codes)[8], int bits) {
    for (int i = 0; i < 8; i++) {
        brick[4 * lane + i / 2] |= (codes[i] & LOW_NIBBLES) << i % 2 * 4;
        for (int bit = 4; bit < bits; bit++) brick[32 * bit + lane] |= (codes[i] >> bit & LOW_BITS) << i;
    }
}

// Puts row r of `rows` in a row of bricks, which began as zeros.
static void lay_row(uint4 *bricks, const Bricks &form, const Packing *p, PackedRows rows, int r,
                    double unit) {
    auto brick = [&](int column) { return (char *)(bricks + column / BRICK_COLS * form.chunks); };
    auto cell = [&](int column) { return r * BRICK_COLS + column % BRICK_COLS; };

    for (int c = 0; c < p->cols; c += 32) {
        uint32_t codes[8] = {};
        memcpy(codes, rows.codes + (size_t)r * p->cols + c, MIN(32, p->cols - c));
        lay_codes((uint32_t *)brick(c), cell(c) / 32, codes, p->bits);
    }

    for (int c = 0; c < p->cols; c += 1 << form.span_shift) {
        int from = r * packed_spans(p) + c / p->span;
        int to = cell(c) >> form.span_shift;
        ((uint16_t *)(brick(c) + form.scales))[to] = to_f16((float)(rows.scales[from] / unit));
        if (form.mins) ((uint16_t *)(brick(c) + form.mins))[to] = to_f16((float)(rows.mins[from] / unit));
    }

    for (int c = 0; c < p->cols; c += 1 << form.group_shift) {
        int from = r * packed_groups(p) + c / p->group;
        int to = cell(c) >> form.group_shift;
        if (form.steps) brick(c)[form.steps + to] = (char)rows.steps[from];
        if (form.min_steps) brick(c)[form.min_steps + to] = (char)rows.min_steps[from];
    }
}

// Copies a matrix's input_scales to the card, once for all that share them, and finds room for a rotated
// input. That is f16, so the scales are divided by their geometric mean, which leaves it about its size.
static InputScales load_input_scales(Gpu *g, const Packing *p) {
    InputScales &known = g->input_scales[p->input_scales];
    if (known.on_card) return known;

    std::vector<float> scales(p->input_scales, p->input_scales + p->cols);
    double logarithms = 0;
    for (float scale : scales) logarithms += std::isnormal(scale) ? log2f(fabsf(scale)) : 0;
    known.unit = exp2f(rintf((float)logarithms / (float)p->cols));
    for (float &scale : scales) scale /= known.unit;

    if (p->cols > g->rotated_in_cols) {
        void *wider = reserve(g, (size_t)g->limits.max_tokens * p->cols * sizeof(__half));
        if (!wider) return known;
        g->rotated_in = wider;
        g->rotated_in_cols = p->cols;
    }
    known.on_card = (float *)reserve(g, p->cols * sizeof(float));
    if (known.on_card) gpu_write(g, known.on_card, scales.data(), p->cols * sizeof(float));
    return known;
}

static bool load_packed(Gpu *g, Matrix *w, Error *error) {
    const Packing *p = w->packing;
    Bricks form = plan_bricks(p);
    InputScales input = {.on_card = NULL, .unit = 1};
    if (p->input_scales) input = load_input_scales(g, p);

    // Find room for the form, the bricks and the rows' units, in one piece.
    size_t row_chunks = (size_t)form.across * form.chunks;
    size_t chunks = CEIL_DIV(w->rows, BRICK_ROWS) * row_chunks;
    size_t bytes = sizeof form + chunks * sizeof(uint4) + w->rows * sizeof(float);
    Bricks *on_card = (Bricks *)reserve(g, bytes);
    if (!on_card || (p->input_scales && !input.on_card)) return report_no_room(g, bytes, "", error);
    form.data = (const uint4 *)(on_card + 1);
    form.row_units = (const float *)(form.data + chunks);
    form.input_scales = input.on_card;

    // Lay it out on the host, eight rows at a time. packed_read may be cut short, which would leak a vector.
    uint4 *bricks = (uint4 *)allocate(chunks, sizeof *bricks);
    float *row_units = (float *)allocate(w->rows, sizeof *row_units);
    for (int first = 0; first < w->rows; first += BRICK_ROWS) {
        int n = MIN(BRICK_ROWS, w->rows - first);
        PackedRows rows = packed_read(p, first, n);
        for (int r = 0; r < n; r++) {
            double unit = unit_for_row(p, rows, r);
            lay_row(&bricks[first / BRICK_ROWS * row_chunks], form, p, rows, r, unit);
            row_units[first + r] = (float)(unit * p->unit * input.unit);
        }
        packed_free(rows);
    }

    // Copy it, and point the matrix at the copy.
    gpu_write(g, on_card, &form, sizeof form);
    gpu_write(g, (void *)form.data, bricks, chunks * sizeof(uint4));
    gpu_write(g, (void *)form.row_units, row_units, w->rows * sizeof(float));
    deallocate(bricks);
    deallocate(row_units);
    w->data = on_card;
    g->largest_brick = MAX(g->largest_brick, form.chunks);
    if (has_fault(g)) return report_fault(g, error);
    return true;
}

// table[code] for the four codes in the low half of a word. __byte_perm picks among 8 bytes, by three bits of
// each nibble. So both halves of the table are asked, and each code's top bit then picks between the answers.
DEVICE uint32_t look_up(uint4 table, uint32_t nibbles) {
    uint32_t lower = __byte_perm(table.x, table.y, nibbles & 0x7777);
    uint32_t upper = __byte_perm(table.z, table.w, nibbles & 0x7777);
    return __byte_perm(lower, upper, 0x3210 | (nibbles & 0x8888) >> 1);
}

// The reverse of lay_codes: the 32 codes of a lane of a brick, as bytes. A table's are replaced by its bytes.
DEVICE void load_codes(uint32_t (&codes)[8], const Bricks &form, const uint4 *brick, int slot) {
    uint4 chunk = brick[slot];
    uint32_t nibbles[4] = {chunk.x, chunk.y, chunk.z, chunk.w};

    if (form.has_table) {
        UNROLLED for (int i = 0; i < 4; i++) {
            uint32_t low = look_up(form.table, nibbles[i]);
            uint32_t high = look_up(form.table, nibbles[i] >> 16);
            codes[2 * i] = __byte_perm(low, high, 0x6420);      // from the even nibbles
            codes[2 * i + 1] = __byte_perm(low, high, 0x7531);  // from the odd ones
        }
        return;
    }

    UNROLLED for (int i = 0; i < 8; i++) codes[i] = nibbles[i / 2] >> i % 2 * 4 & LOW_NIBBLES;
    NOT_UNROLLED for (int bit = 4; bit < form.bits; bit++) {
        uint32_t plane = ((const uint32_t *)brick)[32 * bit + slot];
        UNROLLED for (int i = 0; i < 8; i++) codes[i] += (plane >> i & LOW_BITS) << bit;
    }
}

// {scale * step, -min * min_step} for one of a brick's 8 x 128 cells. Each word has its f16 twice.
DEVICE uint2 load_factors(const Bricks &form, const uint4 *brick, int cell) {
    const char *bytes = (const char *)brick;
    int span = cell >> form.span_shift;
    int group = cell >> form.group_shift;

    float scale = __half2float(((const __half *)(bytes + form.scales))[span]);
    float min = form.mins ? __half2float(((const __half *)(bytes + form.mins))[span]) : 0;
    if (form.steps) scale *= (float)(int8_t)bytes[form.steps + group];
    if (form.min_steps) min *= (float)(uint8_t)bytes[form.min_steps + group];
    return make_uint2(pack(scale, scale), pack(-min, -min));
}

// Four codes become four weights in f16, in their row's unit.
//
// From 1024 on, f16 counts in whole numbers. So the byte 0x64 in front of a code makes the f16 1024 + code,
// with no conversion. Adding the bias, -(1024 + zero), is exact too.
DEVICE uint2 widen_codes(uint32_t codes, uint32_t bias, uint2 factors) {
    auto widen_two = [&](uint32_t picks) {
        const uint32_t ONES = 0x3c003c00;
        uint32_t values = multiply_add_pairs(__byte_perm(codes, 0x64, picks), ONES, bias);
        return multiply_add_pairs(values, factors.x, factors.y);
    };
    return make_uint2(widen_two(0x4140), widen_two(0x4342));  // from bytes 0 and 1; from bytes 2 and 3
}

// packed_rotate, by a warp that has 128 columns, four in each lane. `left` counts the row's columns from the
// warp's first on. Each round replaces pairs by their sum and their difference.
DEVICE float4 rotate_columns(float4 v, int left) {
    int size = 32;
    if (left >= 64 && lane() < 16) size = 64;
    if (left >= 128) size = 128;

    // In the first two rounds a lane has both of each pair...
    v = make_float4(v.x + v.y, v.x - v.y, v.z + v.w, v.z - v.w);
    v = make_float4(v.x + v.z, v.y + v.w, v.x - v.z, v.y - v.w);

    // ...and in the others its partner has one.
    UNROLLED for (int distance = 1; distance < 32; distance *= 2) {
        auto partner = [&](float x) { return __shfl_xor_sync(ALL_LANES, x, distance); };
        float4 other = {partner(v.x), partner(v.y), partner(v.z), partner(v.w)};
        if (4 * distance < size) v = other + (lane() & distance ? -1.0f : 1.0f) * v;
    }
    return rsqrtf((float)size) * v;
}

// `embed` for a packed table. One warp for each 128 columns of each token, and four columns for each lane.
static __global__ void embed_packed(Rows x, const Bricks *table, GpuBatch batch) {
    begin_kernel();
    const Bricks &form = *table;
    int id = batch.tokens[blockIdx.x].id;
    int first = (int)blockIdx.y * BRICK_COLS;
    int four = first / 4 + lane();

    // Eight lanes load the same 32 codes, and each keeps four. An index would move the array to memory.
    const uint4 *brick = form.brick(id, first);
    int cell = id % BRICK_ROWS * BRICK_COLS + 4 * lane();
    uint32_t codes[8];
    load_codes(codes, form, brick, cell / 32);
    uint32_t own = 0;
    UNROLLED for (int i = 0; i < 8; i++) own += codes[i] * (1 << lane() % 8 >> i & 1);
    float4 v = form.row_units[id] * unpack(widen_codes(own, form.bias, load_factors(form, brick, cell)));

    // What would be done to an input is done to the weights, in the reverse order.
    if (form.input_scales) v = rotate_columns(v, x.width - first);
    if (4 * four >= x.width) return;
    if (form.input_scales) v = v * ((const float4 *)form.input_scales)[four];
    ((float4 *)row_of<float>(x, (int)blockIdx.x))[four] = v;
}

static void run_packed_embed(Gpu *g, Rows x, const Matrix *table) {
    dim3 grid(x.count, CEIL_DIV(x.width, BRICK_COLS));
    launch(g, embed_packed, grid, 32, 0, x, (const Bricks *)table->data, g->sent);
}

// rotated_in[row] = rotate(input_scales * in[row]), by the scales of the matrix that will read the row: that
// is part `part` of the Linear, or else an expert's. Then each choice has a row, since experts may differ.
//
// One warp for each 128 columns of each row, and four columns for each lane. The bound is latency.
static __global__ void rotate_inputs(const __grid_constant__ MatmulArgs args, int part,
                                     const Candidate *choices) {
    begin_kernel();
    int row = (int)blockIdx.x;
    int first = ((int)blockIdx.y * (BLOCK / 32) + warp()) * ROTATION_SIZE;
    int four = first / 4 + lane();

    // Find the scales, if there are any.
    const Matrix *w = &args.w.part[part];
    if (args.mlps) {
        const Mlp *mlp = &args.mlps[choices[row].id];
        w = args.epilogue == GATE ? mlp->gate_up.part : mlp->down.part;
    }
    if (w->type != PACKED || first >= w->cols) return;
    const float4 *scales = (const float4 *)bricks_of(*w).input_scales;
    if (!scales) return;

    bool real = 4 * four < w->cols;
    const uint2 *in = (const uint2 *)row_of<__half>(args.in, row / args.readers());
    float4 v = rotate_columns(real ? scales[four] * unpack(in[four]) : float4(), w->cols - first);
    if (real) ((uint2 *)row_of<__half>(args.rotated_in, row))[four] = narrow(v);
}

// Gives a matmul its rotated input, in `room`, which may be where the input lies.
static void rotate_into(Gpu *g, void *room, MatmulArgs *args, int part, const Candidate *choices) {
    args->rotated_in = {.data = room, .type = F16, .count = args->out.count, .width = args->in.width};
    dim3 grid(args->out.count, CEIL_DIV(args->in.width, 4 * BLOCK));
    launch(g, rotate_inputs, grid, BLOCK, 0, *args, part, choices);
}

// Fills the ring of stages, as Pipeline does. A stage is 128 columns of the tokens, and then two bricks for
// each warp, which that warp copies itself.
template <class S>
struct PackedPipeline {
    static constexpr int CHUNKS = BRICK_COLS / 8;  // of a token
    static_assert(S::M == 1 && S::TOKEN_WARPS == 1);

    Copier<S::TOKENS, CHUNKS, S::THREADS> tokens;
    const uint4 *bricks[2];  // this warp's first, in each strip
    int chunks[2];           // in each of them
    int begin, end;          // the block's columns

    MEMBER PackedPipeline(const MatmulArgs &args, const MatmulShare &share)
        : begin(share.begin), end(share.end) {
        // Past the last row any brick will do.
        UNROLLED for (int s = 0; s < 2; s++) {
            const Bricks &form = bricks_of(*share.w[s]);
            bricks[s] = form.brick(min(share.row[s] + S::first_row(0), share.w[s]->rows - 1), begin);
            chunks[s] = form.chunks;
        }

        bool rotated = bricks_of(*share.w[0]).input_scales;
        const void *in = rotated ? args.rotated_in.data : args.in.data;
        int readers = rotated ? 1 : args.readers();
        tokens.aim(in, args.in.width / 8, share.n_tokens, [&](int i) { return share.out_row(i) / readers; });
    }

    MEMBER int column(int turn) const { return begin + turn * BRICK_COLS; }
    MEMBER bool has(int turn) const { return column(turn) < end; }

    MEMBER uint4 *stage(int turn) const {
        int size = S::TOKENS * CHUNKS + CEIL_DIV(S::ROW_WARPS * (chunks[0] + chunks[1]), 8) * 8;
        return (uint4 *)shared_memory() + (unsigned)turn % S::STAGES * size;
    }

    MEMBER uint4 *brick(int turn, int strip) const {
        return stage(turn) + S::TOKENS * CHUNKS + warp() * (chunks[0] + chunks[1]) + strip * chunks[0];
    }

    MEMBER void copy_weights(int turn) const {
        if (!has(turn)) return;
        UNROLLED for (int s = 0; s < 2; s++) {
            uint4 *to = brick(turn, s) + lane();
            const uint4 *from = bricks[s] + turn * chunks[s] + lane();
            UNROLLED for (int i = 0; i < MOST_BRICK_CHUNKS; i += 32) {
                if (i + lane() < chunks[s]) copy_async(to + i, from + i, true);
            }
        }
    }

    // Lanes t = 0 to 3 will read a token's chunks 4 t + j at the same moment. So that they meet in no bank,
    // that chunk is put in place 4 j + t.
    MEMBER void copy_tokens_and_commit(int turn) const {
        int place = thread() % CHUNKS;
        int chunk = place % 4 * 4 + place / 4;
        if (has(turn)) tokens.copy(stage(turn), column(turn) / 8 + chunk - place, end / 8);
        commit_copies();
    }
};

// sums += this warp's two bricks times a stage's tokens.
template <class S>
DEVICE void multiply_packed(typename S::Sums &sums, const Bricks *(&forms)[2], const uint4 *(&bricks)[2],
                            uint4 *tokens) {
    uint32_t codes[2][8];
    uint2 factors[2];
    uint32_t biases[2];
    UNROLLED for (int s = 0; s < 2; s++) {
        load_codes(codes[s], *forms[s], bricks[s], lane());
        factors[s] = load_factors(*forms[s], bricks[s], 32 * lane());
        biases[s] = forms[s]->bias;
    }

    // Take a lane's 32 columns a chunk of the tokens at a time, which is two mmas deep.
    UNROLLED for (int j = 0; j < 4; j++) {
        // In the smallest groups, the second 16 have factors of their own.
        UNROLLED for (int s = 0; s < 2; s++) {
            if (j == 2 && forms[s]->group_shift == 4)
                factors[s] = load_factors(*forms[s], bricks[s], 32 * lane() + 16);
        }

        // Four codes of each strip make a fragment of A.
        uint4 a[2];
        UNROLLED for (int k = 0; k < 2; k++) {
            uint2 strip0 = widen_codes(codes[0][2 * j + k], biases[0], factors[0]);
            uint2 strip1 = widen_codes(codes[1][2 * j + k], biases[1], factors[1]);
            a[k] = make_uint4(strip0.x, strip1.x, strip0.y, strip1.y);
        }

        // The fragments of B are the same columns of token g.
        UNROLLED for (int n = 0; n < S::N; n++) {
            uint4 b = *chunk_at<BRICK_COLS / 8>(tokens, 8 * n, 4 * j, lane() / 4, lane() % 4);
            mma(sums[0][n], a[0], b.x, b.y);
            mma(sums[0][n], a[1], b.z, b.w);
        }
    }
}

// The main loop, in the steps of `accumulate`.
template <class S>
DEVICE void accumulate_packed(typename S::Sums &sums, const MatmulArgs &args, const MatmulShare &share) {
    constexpr int AHEAD = S::STAGES - 1;
    PackedPipeline<S> pipeline(args, share);
    const Bricks *forms[2] = {&bricks_of(*share.w[0]), &bricks_of(*share.w[1])};
    float units[2];
    UNROLLED for (int s = 0; s < 2; s++) {
        units[s] = forms[s]->row_units[min(share.row[s] + S::row(0), share.w[s]->rows - 1)];
    }

    for (int turn = 0; turn < AHEAD; turn++) pipeline.copy_weights(turn);
    await_previous();
    for (int turn = 0; turn < AHEAD; turn++) pipeline.copy_tokens_and_commit(turn);

    for (int turn = 0; pipeline.has(turn); turn++) {
        await_copies<AHEAD - 1>();
        __syncthreads();
        pipeline.copy_weights(turn + AHEAD);
        pipeline.copy_tokens_and_commit(turn + AHEAD);

        const uint4 *bricks[2] = {pipeline.brick(turn, 0), pipeline.brick(turn, 1)};
        multiply_packed<S>(sums, forms, bricks, pipeline.stage(turn));
    }

    // The sums are still in their rows' units.
    UNROLLED for (int n = 0; n < S::N; n++) {
        sums[0][n] = make_float4(units[0], units[0], units[1], units[1]) * sums[0][n];
    }
}

// The kernel is `matmul` itself, which in these tiles has that loop beside its other two.
static void launch_packed_matmul(Gpu *g, const MatmulArgs &args, int size, dim3 grid) {
    static void (*const kernels[])(MatmulArgs) = {
        matmul<TileShape<PACKED_SIZE>>,
        matmul<TileShape<PACKED_SIZE + 1>>,
        matmul<TileShape<PACKED_SIZE + 2>>,
    };
    Tile t = tile_of(size);
    int stage = t.tokens * BRICK_COLS * 2 + t.rows / BRICK_ROWS * g->largest_brick * 16;
    int shared_bytes = MAX(t.stages * stage, shared_bytes_of(t));
    launch(g, kernels[size - PACKED_SIZE], grid, 32 * t.rows / t.warp_rows, shared_bytes, args);
}

// ---- 8. Experts -------------------------------------------------------------
/* The host never learns which experts were chosen, so a step stays one CUDA graph. It takes four kernels:
 *
 *     route      makes each token's K choices, and lists them by expert, in groups of one tile's tokens
 *     matmul     gate and up, for all experts at once (a grouped matmul): one row for each choice
 *     matmul     down, likewise
 *     combine    weighs each token's K rows, and adds them to the residual stream
 *
 * The order within a list depends on timing, but no token's sums depend on its neighbours in a tile. The
 * bound is reading the chosen experts' weights. For `route` and `combine` it is latency. */

// One warp finds the top k of a token's merits. Lane i gets the rank of number i, and later lanes get 0.
DEVICE Rank choose_top(const float *merits, const Router &w) {
    Rank own = 0;

    // Each round finds the best below that of the round before.
    Rank below = ~0ull;
    for (int round = 0; round < w.top_k; round++) {
        Rank best = 0;
        for (int e = lane(); e < w.n_experts; e += 32) {
            if (rank_of(merits[e], e) < below) best = max(best, rank_of(merits[e], e));
        }
        below = lanes_max(best);
        if (round == lane()) own = below;
    }
    return own;
}

// Lane i gets choice i, and its share of the softmax. That is over all E, or in most families over the top k.
DEVICE Candidate choose_by_softmax(const float *scores, const Router &w) {
    Rank rank = choose_top(scores, w);
    float largest = scores[id_of(lanes_max(rank))];
    float own = rank ? expf(scores[id_of(rank)] - largest) : 0;

    float total = w.normalize ? own : 0;
    for (int e = lane(); !w.normalize && e < w.n_experts; e += 32) total += expf(scores[e] - largest);
    return {.id = id_of(rank), .value = own / lanes_sum(total)};
}

// Sets the merits of all but the best few groups to -infinity. Each lane judges every 32nd group.
DEVICE void rule_out_groups(float *merits, Rank *ranks, const Router &w) {
    int size = w.n_experts / w.n_groups;

    // A group is as good as its best two together.
    for (int group = lane(); group < w.n_groups; group += 32) {
        float best = -INFINITY;
        float second = -INFINITY;
        for (int e = group * size; e < (group + 1) * size; e++) {
            if (merits[e] > second) second = fminf(merits[e], best);
            best = fmaxf(merits[e], best);
        }
        ranks[group] = rank_of(best + second, group);
    }
    __syncwarp();

    // A group's place is the number of those above it.
    for (int group = lane(); group < w.n_groups; group += 32) {
        if (count_above(ranks, w.n_groups, ranks[group]) < w.top_groups) continue;
        for (int e = group * size; e < (group + 1) * size; e++) merits[e] = -INFINITY;
    }
    __syncwarp();
}

// Lane i gets choice i, and the sigmoid of its score. The bias counts only in the choice.
DEVICE Candidate choose_by_sigmoid(const float *scores, const Router &w) {
    Rank *ranks = (Rank *)shared_memory();          // (groups)
    float *merits = (float *)(ranks + w.n_groups);  // (E)
    for (int e = lane(); e < w.n_experts; e += 32) merits[e] = sigmoid(scores[e]) + w.choice_bias[e];
    __syncwarp();
    if (w.top_groups < w.n_groups) rule_out_groups(merits, ranks, w);

    // The 1e-20 is for 0 / 0.
    Rank rank = choose_top(merits, w);
    float own = rank ? sigmoid(scores[id_of(rank)]) : 0;
    float total = lanes_sum(own) + 1e-20f;
    return {.id = id_of(rank), .value = w.normalize ? own / total : own};
}

// choices[t] = the k experts that scores[t] favours, and their weights        choices (T, K), scores (T, E)
//
// One warp for each token. Lane i ends up with choice i.
static __global__ void route(Candidate *choices, ExpertLists lists, Rows scores, Router w, int group_size) {
    begin_kernel();
    int token = (int)blockIdx.x;
    const float *score = row_of<float>(scores, token);
    Candidate own = w.by_sigmoid ? choose_by_sigmoid(score, w) : choose_by_softmax(score, w);
    if (lane() >= lists.per_token) return;

    // The shared expert does not compete. Every token uses it, whole or through a gate of its own.
    if (lane() == w.top_k) {
        own = {.id = w.n_experts, .value = w.by_sigmoid ? 1 : sigmoid(score[w.n_experts])};
    } else if (w.gains) {
        own.value *= w.gains[own.id];
    }

    // Take a place in the expert's list.
    int expert = own.id;
    int choice = token * lists.per_token + lane();
    int place = atomicAdd(&lists.counts[expert], 1);
    choices[choice] = own;
    lists.members[expert * lists.room + place] = choice;

    // Whoever is first in a group announces it to the matmul.
    if (place % group_size == 0) {
        int group = atomicAdd(lists.n_groups, 1);
        lists.groups[group] = make_int2(expert, place);
    }
}

// x[t] += the sum, over token t's choices c, of weight[c] outputs[c]        x (T, C), outputs (T K, C)
//
// One thread for each channel of each token.
static __global__ void combine(Rows x, Rows outputs, const Candidate *choices, ExpertLists lists,
                               int n_experts) {
    begin_kernel();
    int token = (int)blockIdx.x;
    int channel = (int)blockIdx.y * BLOCK + thread();

    // The first token's threads also empty the lists, for the next layer.
    for (int e = channel; token == 0 && e <= n_experts; e += (int)gridDim.y * BLOCK) lists.counts[e] = 0;
    if (token == 0 && channel == 0) *lists.n_groups = 0;
    if (channel >= x.width) return;

    int K = lists.per_token;
    float sum = 0;
    for (int choice = token * K; choice < (token + 1) * K; choice++)
        sum += choices[choice].value * row_of<float>(outputs, choice)[channel];
    row_of<float>(x, token)[channel] += sum;
}

static ExpertLists lists_for(const Gpu *g, const Router *w) {
    ExpertLists lists = g->lists;
    lists.per_token = n_selected(w);
    return lists;
}

// A tile that holds twice the average list. The host cannot see the experts' table, so if any matrix on the
// card is packed, these may be.
static int tile_for_experts(const Gpu *g, int tokens, const Router *w) {
    int twice_average = 2 * tokens * n_selected(w) / n_mlps(w);
    int wanted = MIN(tokens, twice_average);
    return g->largest_brick ? packed_tile_for(wanted) : tile_for(wanted);
}

static void gpu_route(Backend *b, Candidate *choices, Rows scores, const Router *w) {
    Gpu *g = (Gpu *)b;
    Tile t = tile_of(tile_for_experts(g, scores.count, w));
    Router router = *w;
    drop_packings(&router.scores);
    int shared_bytes = w->by_sigmoid ? (int)(w->n_groups * sizeof(Rank) + w->n_experts * sizeof(float)) : 0;
    launch(g, route, scores.count, 32, shared_bytes, choices, lists_for(g, w), scores, router, t.tokens);
}

static void gpu_experts(Backend *b, Rows x, Rows in, const Candidate *choices, const Experts *w) {
    Gpu *g = (Gpu *)b;
    ExpertLists lists = lists_for(g, &w->router);
    int rows = x.count * lists.per_token;  // T K
    int I = MAX(w->intermediate_size, w->shared_size);
    Rows intermediate = {.data = g->expert_intermediate, .type = F16, .count = rows, .width = I};
    Rows outputs = {.data = g->expert_out, .type = F32, .count = rows, .width = x.width};

    // The grid must have room for the most groups that there can be. Each list may end in a short one.
    int size = tile_for_experts(g, x.count, &w->router);
    Tile t = tile_of(size);
    int groups = MIN(rows, n_mlps(&w->router) + rows / t.tokens);

    // If the input is to be rotated, it goes where the outputs will later be.
    bool may_rotate = !g->input_scales.empty();
    MatmulArgs gate_up = matmul_args(g, intermediate, in, GATE);
    gate_up.mlps = w->mlps;
    gate_up.lists = lists;
    if (may_rotate) rotate_into(g, outputs.data, &gate_up, 0, choices);
    launch_matmul(g, gate_up, size, plan_grid(g, t, groups, CEIL_DIV(I, t.rows / 2), x.width));

    MatmulArgs down = matmul_args(g, outputs, intermediate, STORE);
    down.in_unit = GATED_UNIT;
    down.mlps = w->mlps;
    down.lists = lists;
    if (may_rotate) rotate_into(g, intermediate.data, &down, 0, choices);
    launch_matmul(g, down, size, plan_grid(g, t, groups, CEIL_DIV(x.width, t.rows), I));

    dim3 grid(x.count, CEIL_DIV(x.width, BLOCK));
    launch(g, combine, grid, BLOCK, 0, x, outputs, choices, lists, w->router.n_experts);
}

// ---- 9. Attention -----------------------------------------------------------
// A page of the KV cache holds (G, PAGE_TOKENS, D) keys, and as many values. In an FP8 cache each head's
// (PAGE_TOKENS, D) bytes are followed by its (PAGE_TOKENS) scales. A row of qkv is H query heads, then G
// keys, then G values. Gates, if there are any, follow each query or else come last.

constexpr int NARROW_HEAD = 256;  // the largest for this part's flash attention...
constexpr int WIDE_HEAD = 512;    // ...and for that of part 11

struct AttentionArgs {  // of all its kernels
    Rows qkv;
    Attention w;
    int query_stride, gate_offset;  // as in core.h
    int page_bytes;                 // of one head
    GpuBatch batch;

    MEMBER float *query_head(int token, int head) const {
        return row_of<float>(qkv, token) + head * query_stride;
    }

    MEMBER char *page_in(uint16_t *cache, int page, int kv_head) const {  // of w.keys or w.values
        return (char *)cache + ((size_t)page * w.kv_heads + kv_head) * page_bytes;
    }
};

static AttentionArgs attention_args(const Gpu *g, Rows qkv, const Attention *w) {
    Attention layer = *w;
    drop_packings(&layer.qkv);
    drop_packings(&layer.out);
    return {
        .qkv = qkv,
        .w = layer,
        .query_stride = query_stride(w),
        .gate_offset = gate_offset(w),
        .page_bytes = PAGE_TOKENS * cached_head_bytes(w),
        .batch = g->sent,
    };
}

// A warp holds a head in N registers of each lane. A lane has every 32nd channel, and zeros past D.
template <int N>
DEVICE float sum_of_squares(const float (&x)[N]) {
    float squares = 0;
    UNROLLED for (int j = 0; j < N; j++) squares += x[j] * x[j];
    return lanes_sum(squares);
}

template <int N>
DEVICE bool any_nan(const float (&x)[N]) {
    bool found = false;
    UNROLLED for (int j = 0; j < N; j++) found |= x[j] != x[j];
    return __any_sync(ALL_LANES, found);
}

// RMSNorm of such a head, where it lies.
template <int N>
DEVICE void norm_head(float (&x)[N], const Norm &norm, int D) {
    float scale = rsqrtf(sum_of_squares(x) / (float)D + norm.epsilon);
    UNROLLED for (int j = 0; j < N; j++) {
        int i = lane() + 32 * j;
        if (i < D) x[j] *= scale * norm.weight[i];
    }
}

// One warp writes a key or a value to row `within` of its page.
template <int N>
DEVICE void store_f16(char *page, int within, const float (&x)[N], int D) {
    UNROLLED for (int j = 0; j < N; j++) {
        int i = lane() + 32 * j;
        if (i < D) ((__half *)page)[within * D + i] = narrow(x[j]);
    }
}

// The same in FP8, with a scale for the row. The scale is one that f16 holds exactly, and that keeps the row
// within f16, so that widen_page can multiply in f16.
template <int N>
DEVICE void store_fp8(char *page, int within, const float (&x)[N], int D) {
    float largest = 0;
    UNROLLED for (int j = 0; j < N; j++) largest = fmaxf(largest, fabsf(x[j]));
    float scale = lanes_max(largest) / LARGEST_FP8;
    scale = __half2float(narrow(fminf(fmaxf(scale, 0x1p-14f), floorf(65504 / LARGEST_FP8))));

    // On older cards `widen` turns a NaN into a number, so the scale carries it.
    bool has_nan = any_nan(x);
    if (lane() == 0) ((float *)(page + PAGE_TOKENS * D))[within] = has_nan ? NAN : scale;

    float gain = 1 / scale;
    UNROLLED for (int j = 0; j < N; j++) {
        int i = lane() + 32 * j;
        if (i < D) page[within * D + i] = (char)pack_fp8(gain * x[j], 0);
    }
}

// Channel i of a head, times its norm's weight, after RoPE has turned it with its partner.
DEVICE float rotated_channel(const float *head, const float *weight, const float *rotation, int pairs,
                             int i) {
    auto weighted = [&](int j) { return weight ? head[j] * weight[j] : head[j]; };
    if (i >= 2 * pairs) return weighted(i);

    // The point (x, y) becomes (x cos - y sin, y cos + x sin). `rotation` has the cosines, then the sines.
    int pair = i < pairs ? i : i - pairs;
    float partner = i < pairs ? -weighted(i + pairs) : weighted(pair);
    return weighted(i) * rotation[pair] + partner * rotation[pairs + pair];
}

// Token t's row of a table of angles: see Batch.rotations.
DEVICE const float *rotation_of(const GpuBatch &batch, int n_tokens, int t, int rope_offset, int rotated) {
    const float *table = batch.rotations + (size_t)n_tokens * rope_offset;  // (T, rotated)
    return table + (size_t)t * rotated;
}

// RMSNorm, RoPE and the write to the cache, fused into one kernel because the bound is latency. The norm's
// scale is the same for a whole head, so it can be applied last.
//
// One warp for each head of q or k of each token. The warp of a key also stores its value.
template <int N>  // channels for each lane
static __global__ void rotate_and_store(AttentionArgs args) {
    const Attention &w = args.w;
    let_next_start();

    // Find the token's page while the matmul before still runs.
    int t = (int)blockIdx.x;
    int head = (int)blockIdx.y * (BLOCK / 32) + warp();
    int kv_head = head - w.heads;  // negative for a query
    Token token = args.batch.tokens[t];
    int D = w.head_size;
    int page = args.batch.spans[token.span].pages[token.position / PAGE_TOKENS];
    await_previous();
    if (kv_head >= (w.borrows ? 0 : w.kv_heads)) return;

    // Find the head, its norm and its angles.
    bool is_key = kv_head >= 0;
    float *x = is_key ? args.query_head(t, w.heads) + kv_head * D : args.query_head(t, head);
    const float *weight = is_key ? w.k_norm.weight : w.q_norm.weight;
    float epsilon = is_key ? w.k_norm.epsilon : w.q_norm.epsilon;
    const float *rotation = rotation_of(args.batch, args.qkv.count, t, w.rope_offset, w.rotated);

    // Each lane turns every 32nd channel.
    float y[N], v[N];
    float squares = 0;
    UNROLLED for (int j = 0; j < N; j++) {
        int i = lane() + 32 * j;
        y[j] = i < D ? rotated_channel(x, weight, rotation, w.rotated / 2, i) : 0;
        v[j] = i < D && is_key ? x[w.kv_heads * D + i] : 0;
        squares += i < D ? x[i] * x[i] : 0;
    }
    squares = lanes_sum(squares);
    float scale = weight ? rsqrtf(squares / (float)D + epsilon) : 1;

    // One family lengthens its queries far into a text.
    if (w.growth && !is_key) {
        int periods = token.position / w.growth_period;
        scale *= 1 + w.growth * log1pf((float)periods);
    }

    // A query is written where it lay, so all lanes must have read it.
    __syncwarp();
    UNROLLED for (int j = 0; j < N; j++) {
        int i = lane() + 32 * j;
        y[j] = i < D ? scale * y[j] : 0;
        if (i < D && !is_key) x[i] = y[j];
    }
    if (!is_key) return;
    if (w.v_norm.weight) norm_head(v, w.v_norm, D);

    // A NaN among the values would reach earlier tokens too, since 0 times NaN is NaN. Among the keys it is
    // masked like any other score. So it moves there.
    if (any_nan(v)) {
        y[0] = NAN;
        UNROLLED for (int j = 0; j < N; j++) v[j] = 0;
    }

    // The key and its value join the cache.
    char *keys = args.page_in(w.keys, page, kv_head);
    char *values = args.page_in(w.values, page, kv_head);
    int within = token.position % PAGE_TOKENS;
    if (w.fp8_cache) {
        store_fp8(keys, within, y, D);
        store_fp8(values, within, v, D);
    } else {
        store_f16(keys, within, y, D);
        store_f16(values, within, v, D);
    }
}

static void gpu_rotate_and_store(Backend *b, Rows qkv, const Attention *w) {
    Gpu *g = (Gpu *)b;
    auto kernel =
        w->head_size > NARROW_HEAD ? rotate_and_store<WIDE_HEAD / 32> : rotate_and_store<NARROW_HEAD / 32>;
    dim3 grid(qkv.count, CEIL_DIV(w->heads + (w->borrows ? 0 : w->kv_heads), BLOCK / 32));
    launch(g, kernel, grid, BLOCK, 0, attention_args(g, qkv, w));
}

/* Flash attention: out = softmax(scale q k') v        out, q (T, H, D); k, v (positions, G, D)
 *
 * The idea. The plain form stores all of a query's scores, since the softmax needs their largest and their
 * sum. Here they never reach memory. An online softmax takes one page of keys at a time, and keeps three
 * things for each query. When a page brings a larger score, the other two shrink to match:
 *
 *     largest' = max(largest, the page's scores)          shrink = exp(largest - largest')
 *     total    = shrink total  + the sum of exp(score - largest')
 *     values   = shrink values + the sum of exp(score - largest') v
 *
 * After the last page, out = values / total.
 *
 * The tile. A block takes one task: up to 64 queries, 16 for each warp, against one head of keys and values.
 * The H / G query heads that share it in grouped-query attention are rows of the same mma, so each page is
 * read once for all of them. All threads copy pages into a ring of stages, as in the matmul.
 *
 * The bound. In a prompt it is the tensor cores. In decoding it is memory, and a sequence has too few queries
 * to fill the card. So the host cuts a long past into parts, and the last block to end merges them. That is
 * split-K for attention, known as flash decoding.
 *
 * An FP8 cache nearly halves those bytes. Its pages are widened to f16 in shared memory, by all four warps,
 * and the rest is the same. An mma in FP8 would need the queries and the softmax's weights rounded too. */

constexpr int TASK_QUERIES = 64;
constexpr int TASK_THREADS = 128;
constexpr int WIDE_QUERIES = 32;       // in a task of part 11
constexpr float LOG2_E = 1.44269504f;  // scores are multiplied by it, since exp2 is cheaper than exp

// The work of one block for each key head. Query q is head q % (H / G) of its group, in token q / (H / G).
struct FlashTask {
    int first, n_queries;  // none in a spare task
    int begin, end;        // its keys' positions, or places in an indexer's list. `begin` starts a page
    int span;
    int part, n_parts;  // of the tasks that have these queries
    int first_slot;     // of their parts, in the scratch memory
};

// A lane's share of the online softmax, for queries g and g + 8 of its warp.
template <int D>  // the head size, rounded up to 64, 128 or 256
struct Flash {
    static constexpr int CHUNKS = D / 8;                      // in a head
    static constexpr int PAGE_CHUNKS = PAGE_TOKENS * CHUNKS;  // of one head's keys, or its values
    static constexpr int RESULT = D / 4 + 1;  // float4s for each query: its values, then {largest, total}

    float4 values[D / 8];  // fragments of C
    float largest[2];
    float total[2];  // only of this lane's keys
};

// Rounds the task's queries to f16, into shared memory. Zeros pad them to whole warps, and to D channels.
template <int D>
DEVICE void load_queries(uint4 *queries, const AttentionArgs &args, const FlashTask &task, int kv_head) {
    constexpr int CHUNKS = Flash<D>::CHUNKS;
    int group = args.w.heads / args.w.kv_heads;
    int rows = CEIL_DIV(task.n_queries, 16) * 16;

    for (int i = thread(); i < rows * CHUNKS; i += TASK_THREADS) {
        int row = i / CHUNKS;
        int chunk = i % CHUNKS;
        int q = task.first + row;
        uint2 low = {};
        uint2 high = {};
        if (row < task.n_queries && chunk * 8 < args.w.head_size) {
            const float *head = args.query_head(q / group, kv_head * group + q % group);
            const float4 *from = (const float4 *)head + 2 * chunk;
            low = narrow(from[0]);
            high = narrow(from[1]);
        }
        *chunk_at<CHUNKS>(queries, row, chunk) = make_uint4(low.x, low.y, high.x, high.y);
    }
}

// One head's page of keys, and its page of values, in shared memory: as f16, with a swizzle...
template <int D>
struct Page {
    uint4 keys[Flash<D>::PAGE_CHUNKS], values[Flash<D>::PAGE_CHUNKS];
};

// ...or as they come from an FP8 cache.
template <int D>
struct Fp8Page {
    uint4 keys[PAGE_TOKENS * D / 16], values[PAGE_TOKENS * D / 16];
    float key_scales[PAGE_TOKENS], value_scales[PAGE_TOKENS];
};

// Starts to copy a page's first n_tokens. After them it holds stale numbers, perhaps NaN, so zeros take their
// place. Zeros also pad the head to D channels.
template <int D>
DEVICE void copy_page(Page<D> &to, const char *keys, const char *values, int n_tokens, int head_size) {
    constexpr int CHUNKS = Flash<D>::CHUNKS;
    UNROLLED for (int first = 0; first < Flash<D>::PAGE_CHUNKS; first += TASK_THREADS) {
        int token = first / CHUNKS + thread() / CHUNKS;
        int chunk = thread() % CHUNKS;
        bool real = token < n_tokens && chunk * 8 < head_size;
        int from = real ? 2 * token * head_size + 16 * chunk : 0;
        copy_async(chunk_at<CHUNKS>(to.keys, token, chunk), keys + from, real);
        copy_async(chunk_at<CHUNKS>(to.values, token, chunk), values + from, real);
    }
}

template <int D>
DEVICE void copy_page(Fp8Page<D> &to, const char *keys, const char *values, int n_tokens, int head_size) {
    constexpr int CHUNKS = D / 16;
    UNROLLED for (int first = 0; first < PAGE_TOKENS * CHUNKS; first += TASK_THREADS) {
        int token = first / CHUNKS + thread() / CHUNKS;
        int chunk = thread() % CHUNKS;
        bool real = token < n_tokens && chunk * 16 < head_size;
        int from = real ? token * head_size + 16 * chunk : 0;
        copy_async(&to.keys[first + thread()], keys + from, real);
        copy_async(&to.values[first + thread()], values + from, real);
    }

    // A stale scale must not come either, so those tokens take the first one's.
    if (thread() >= PAGE_TOKENS) return;
    int from = PAGE_TOKENS * head_size + (thread() < n_tokens ? 4 * thread() : 0);
    copy_float_async(&to.key_scales[thread()], (const float *)(keys + from));
    copy_float_async(&to.value_scales[thread()], (const float *)(values + from));
}

// to = scales * bytes, for a page's keys or its values. Each thread makes one chunk of f16 at a time.
template <int D, int THREADS = TASK_THREADS>
DEVICE void widen_page(uint4 *to, const uint4 *bytes, const float *scales) {
    constexpr int CHUNKS = Flash<D>::CHUNKS;
    UNROLLED for (int first = 0; first < Flash<D>::PAGE_CHUNKS; first += THREADS) {
        int token = first / CHUNKS + thread() / CHUNKS;
        uint2 eight = ((const uint2 *)bytes)[first + thread()];
        uint2 low = widen(eight.x);
        uint2 high = widen(eight.y);
        uint32_t scale = pack(FP8_UNIT * scales[token], FP8_UNIT * scales[token]);
        *chunk_at<CHUNKS>(to, token, thread() % CHUNKS) =
            make_uint4(multiply_pairs(low.x, scale), multiply_pairs(low.y, scale),
                       multiply_pairs(high.x, scale), multiply_pairs(high.y, scale));
    }
}

// A block's shared memory. While the warps work on one page, AHEAD more are on their way.
template <int D, bool FP8_CACHE, int AHEAD>
struct FlashMemory {
    uint4 queries[TASK_QUERIES * Flash<D>::CHUNKS];
    Page<D> ring[AHEAD + 1];

    MEMBER Page<D> &stage(int turn) { return ring[(unsigned)turn % (AHEAD + 1)]; }
    MEMBER Page<D> &in_f16(int turn) { return stage(turn); }
};

// With an FP8 cache the warps work on a widened copy, so the ring needs one stage less.
template <int D, int AHEAD>
struct FlashMemory<D, true, AHEAD> {
    uint4 queries[TASK_QUERIES * Flash<D>::CHUNKS];
    Page<D> widened;
    Fp8Page<D> ring[AHEAD];

    MEMBER Fp8Page<D> &stage(int turn) { return ring[(unsigned)turn % AHEAD]; }
    MEMBER Page<D> &in_f16(int turn) {
        widen_page<D>(widened.keys, stage(turn).keys, stage(turn).key_scales);
        widen_page<D>(widened.values, stage(turn).values, stage(turn).value_scales);
        __syncthreads();
        return widened;
    }
};

// scores (16 queries, 32 keys) += q k', over the 16 channels from `chunk` on. The scores are four fragments
// of eight keys each. A key is a row in memory, which is how the mma wants a column of B.
template <int CHUNKS>
DEVICE void score_channels(float4 (&scores)[4], uint4 q, uint4 *keys, int chunk) {
    UNROLLED for (int i = 0; i < 4; i += 2) {
        int key = lane() % 8 + lane() / 16 * 8;
        uint4 k = load_matrices(chunk_at<CHUNKS>(keys, 8 * i, chunk, key, lane() / 8 % 2));
        mma(scores[i], q, k.x, k.y);
        mma(scores[i + 1], q, k.z, k.w);
    }
}

// The same over all channels of the warp's queries.
template <int D>
DEVICE void score_page(float4 (&scores)[4], uint4 *queries, uint4 *keys) {
    constexpr int CHUNKS = Flash<D>::CHUNKS;
    UNROLLED for (int chunk = 0; chunk < CHUNKS; chunk += 2) {
        uint4 q = load_matrices(chunk_at<CHUNKS>(queries, 16 * warp(), chunk, lane() % 16, lane() / 16));
        score_channels<CHUNKS>(scores, q, keys, chunk);
    }
}

// 2^(score - largest). While all scores are masked `largest` is -infinity too, which must not give NaN.
DEVICE float weight_of(float score, float largest) {
    return exp2f(score - (largest == -INFINITY ? 0 : largest));
}

// Number i of the eight scores that a lane has for its query r. See the fragments of C, at `mma`.
DEVICE float &score_at(float4 (&scores)[4], int r, int i) {
    float4 &fragment = scores[i / 2];
    if (r == 0) return i % 2 ? fragment.y : fragment.x;
    return i % 2 ? fragment.w : fragment.z;
}

// One step of the online softmax, which turns a page's scores into weights. The lane's query r stands at
// own[r], counted from the start of the page. Four lanes share a query's 32 keys.
template <int D>
DEVICE void softmax_page(Flash<D> &f, float4 (&scores)[4], const int (&own)[2], unsigned window,
                         float scale) {
    float shrink[2];
    UNROLLED for (int r = 0; r < 2; r++) {
        // Mask, scale and find the largest. A key in the future has a negative age, which as an unsigned is
        // huge. So one comparison is both the causal mask and the sliding window.
        float largest = f.largest[r];
        UNROLLED for (int i = 0; i < 8; i++) {
            int key = i / 2 * 8 + lane() % 4 * 2 + i % 2;
            unsigned age = own[r] - key;
            float &score = score_at(scores, r, i);
            score = age < window ? score * scale : -INFINITY;
            largest = fmaxf(largest, score);
        }
        largest = lanes_max<4>(largest);

        // Shrink the total to match the new largest, and add the page's weights to it.
        shrink[r] = weight_of(f.largest[r], largest);
        f.largest[r] = largest;
        f.total[r] *= shrink[r];
        UNROLLED for (int i = 0; i < 8; i++) {
            float &score = score_at(scores, r, i);
            score = weight_of(score, largest);
            f.total[r] += score;
        }
    }

    // The values shrink alike.
    UNROLLED for (int i = 0; i < D / 8; i++) {
        f.values[i] = make_float4(shrink[0], shrink[0], shrink[1], shrink[1]) * f.values[i];
    }
}

// values (16 queries, D) += weights (16 queries, 32 keys) v
template <int D>
DEVICE void add_values(Flash<D> &f, const float4 (&weights)[4], uint4 *values) {
    UNROLLED for (int i = 0; i < 4; i += 2) {
        // Two fragments of C side by side have the layout of one of A, so the weights stay in registers.
        float4 left = weights[i];
        float4 right = weights[i + 1];
        uint4 a = make_uint4(pack(left.x, left.y), pack(left.z, left.w), pack(right.x, right.y),
                             pack(right.z, right.w));

        // This sum runs over positions, not channels, so v is transposed as it is loaded.
        UNROLLED for (int chunk = 0; chunk < D / 8; chunk += 2) {
            uint4 v = load_transposed(chunk_at<D / 8>(values, 8 * i, chunk, lane() % 16, lane() / 16));
            mma(f.values[chunk], a, v.x, v.y);
            mma(f.values[chunk + 1], a, v.z, v.w);
        }
    }
}

// Writes out a warp's state of the online softmax, from fragments to rows. It has 16 of a task's queries, and
// SHARE of their D channels.        part (queries, RESULT)
template <int D, int SHARE>
DEVICE void write_part(float4 *part, const Flash<SHARE> &f, int first_row, int first_channel, int n_queries) {
    UNROLLED for (int r = 0; r < 2; r++) {
        int row = first_row + lane() / 4 + 8 * r;
        float total = lanes_sum<4>(f.total[r]);
        if (row >= n_queries) continue;

        // Each of the query's four lanes has two channels in every eight.
        float2 *result = (float2 *)(part + row * Flash<D>::RESULT);
        if (lane() % 4 == 0 && first_channel == 0) result[D / 2] = make_float2(f.largest[r], total);
        UNROLLED for (int i = 0; i < SHARE / 8; i++) {
            float4 v = f.values[i];
            result[first_channel / 2 + 4 * i + lane() % 4] =
                r ? make_float2(v.z, v.w) : make_float2(v.x, v.y);
        }
    }
}

// Makes four channels of one query's output from a task's parts.        parts (n_parts, QUERIES, RESULT)
template <int D, int QUERIES>
DEVICE void merge_four(Rows out, const float4 *parts, const AttentionArgs &args, const FlashTask &task,
                       int kv_head, int row, int four) {
    int group = args.w.heads / args.w.kv_heads;
    int token = (task.first + row) / group;
    int head = kv_head * group + (task.first + row) % group;

    // Begin with the sink, which is a score with no value. So it counts once, however many parts there are.
    float4 sum = {};
    float largest = args.w.sinks ? LOG2_E * args.w.sinks[head] : -INFINITY;
    float total = weight_of(largest, largest);

    // Parts merge by the same online softmax as pages.
#pragma unroll 8  // so that eight parts' loads are under way at once
    for (int part = 0; part < task.n_parts; part++) {
        const float4 *result = parts + (part * QUERIES + row) * Flash<D>::RESULT;
        float2 own = *(const float2 *)(result + D / 4);  // its {largest, total}
        float new_largest = fmaxf(largest, own.x);
        float shrink = weight_of(largest, new_largest);
        float weight = weight_of(own.x, new_largest);
        sum = shrink * sum + weight * result[four];
        total = shrink * total + weight * own.y;
        largest = new_largest;
    }

    // Divide by the total. A gated head can then shut its own output.
    sum = __fdividef(1, total) * sum;
    if (args.w.gated) {
        float4 gate = ((const float4 *)(args.query_head(token, head) + args.gate_offset))[four];
        sum = sum * make_float4(sigmoid(gate.x), sigmoid(gate.y), sigmoid(gate.z), sigmoid(gate.w));
    }
    ((uint2 *)(row_of<__half>(out, token) + head * args.w.head_size))[four] = narrow(sum);
}

// One block makes all of a task's output so.
template <int D, int QUERIES>
DEVICE void merge_parts(Rows out, const float4 *parts, const AttentionArgs &args, const FlashTask &task,
                        int kv_head) {
    int fours = args.w.head_size / 4;
    for (int i = thread(); i < task.n_queries * fours; i += (int)blockDim.x)
        merge_four<D, QUERIES>(out, parts, args, task, kv_head, i / fours, i % fours);
}

// Where a task's parts for one key head begin in the scratch memory, counted in parts.
DEVICE size_t slot_of(const FlashTask &task, int kv_head, int kv_heads) {
    return (size_t)task.first_slot * kv_heads + (size_t)kv_head * task.n_parts;
}

// One block for each task and key head.
template <int D, bool FP8_CACHE, int AHEAD>
static __global__ void __launch_bounds__(TASK_THREADS, 2)
    attend(Rows out, AttentionArgs args, const FlashTask *tasks, Scratch scratch) {
    using F = Flash<D>;
    let_next_start();

    // Find the task while the kernel before still fills the cache.
    int G = args.w.kv_heads;
    int kv_head = (int)blockIdx.x % G;
    int group = args.w.heads / G;
    FlashTask task = tasks[blockIdx.x / G];
    const int *pages = args.batch.spans[task.span].pages;
    await_previous();
    if (task.n_queries == 0) return;

    // Each turn takes one page, and its copies are one group of cp.async.
    auto &memory = *(FlashMemory<D, FP8_CACHE, AHEAD> *)shared_memory();
    auto position = [&](int turn) { return task.begin + turn * PAGE_TOKENS; };
    auto copy = [&](int turn) {
        if (position(turn) < task.end) {
            int page = pages[position(turn) / PAGE_TOKENS];
            const char *keys = args.page_in(args.w.keys, page, kv_head);
            const char *values = args.page_in(args.w.values, page, kv_head);
            copy_page(memory.stage(turn), keys, values, task.end - position(turn), args.w.head_size);
        }
        commit_copies();
    };

    // Send for the first pages, and meanwhile fetch the queries.
    for (int turn = 0; turn < AHEAD; turn++) copy(turn);
    load_queries<D>(memory.queries, args, task, kv_head);

    // The mask needs the positions of this lane's two queries.
    auto position_of = [&](int row) {
        int q = task.first + min(row, task.n_queries - 1);
        return args.batch.tokens[q / group].position;
    };
    int own[2] = {position_of(16 * warp() + lane() / 4), position_of(16 * warp() + lane() / 4 + 8)};
    float scale = LOG2_E * args.w.scale;
    unsigned window = args.w.window ? args.w.window : INT32_MAX;

    F f = {.values = {}, .largest = {-INFINITY, -INFINITY}, .total = {}};
    for (int turn = 0; position(turn) < task.end; turn++) {
        // Await this turn's page, and send for another into the stage that has become free.
        await_copies<AHEAD - 1>();
        __syncthreads();
        Page<D> &page = memory.in_f16(turn);
        copy(turn + AHEAD);
        if (16 * warp() >= task.n_queries) continue;  // in decoding, three warps only copy

        // Score its keys, turn the scores into weights, and add its values in those weights.
        float4 scores[4] = {};
        score_page<D>(scores, memory.queries, page.keys);
        softmax_page(f, scores, {own[0] - position(turn), own[1] - position(turn)}, window, scale);
        add_values(f, scores, page.values);
    }

    // Find the task again, since the loop had no registers to keep it in.
    task = tasks[blockIdx.x / G];

    // Hand in this part. An only part goes through shared memory, so that it too is stored in whole rows.
    constexpr int PART = TASK_QUERIES * F::RESULT;
    static_assert(PART * sizeof(float4) <= sizeof memory);
    size_t slot = slot_of(task, kv_head, G);
    float4 *parts = task.n_parts > 1 ? scratch.parts + slot * PART : (float4 *)shared_memory();
    __syncthreads();
    write_part<D>(parts + task.part * PART, f, 16 * warp(), 0, task.n_queries);
    __syncthreads();

    // The block that ends last merges them all.
    if (task.n_parts == 1 || last_to_arrive(scratch.arrivals + slot, task.n_parts))
        merge_parts<D, TASK_QUERIES>(out, parts, args, task, kv_head);
}

struct FlashKernel {  // `attend` for one size of head and kind of cache
    void (*kernel)(Rows, AttentionArgs, const FlashTask *, Scratch);
    int shared_bytes, part_bytes;
};

template <int D, bool FP8_CACHE, int AHEAD>
static FlashKernel flash_kernel() {
    return {
        .kernel = attend<D, FP8_CACHE, AHEAD>,
        .shared_bytes = sizeof(FlashMemory<D, FP8_CACHE, AHEAD>),
        .part_bytes = TASK_QUERIES * Flash<D>::RESULT * 16,
    };
}

static FlashKernel flash_for(const Gpu *g, const Attention *w) {
    if (w->head_size <= 64) return w->fp8_cache ? flash_kernel<64, true, 2>() : flash_kernel<64, false, 2>();
    if (w->head_size > 128)
        return w->fp8_cache ? flash_kernel<256, true, 2>() : flash_kernel<256, false, 1>();
    if (w->fp8_cache) return flash_kernel<128, true, 2>();

    // A second block on each SM is worth more than a second page on its way, and 100 KB cannot hold both.
    FlashKernel deep = flash_kernel<128, false, 2>();
    bool two_fit = 2 * (deep.shared_bytes + 1024) <= g->shared_per_sm;
    return two_fit ? deep : flash_kernel<128, false, 1>();
}

// The tasks that cutting may add: enough for two blocks on each SM, but few enough to merge quickly. An SM
// holds only one block of the wide kernel, whose parts are merged by many.
static int extra_tasks(const Gpu *g, const FlashPlan &plan) {
    if (plan.wide) return CEIL_DIV(g->sms, plan.kv_heads);
    return MIN(CEIL_DIV(2 * g->sms, plan.kv_heads), 64);
}

static int most_parts(const Gpu *g, const FlashPlan &plan) {
    return 2 * extra_tasks(g, plan);
}  // of cut tasks
static int task_queries(const FlashPlan &plan) { return plan.wide ? WIDE_QUERIES : TASK_QUERIES; }

// A CUDA graph's grid cannot change with the sequences' lengths, so it has room for the most tasks.
static int most_tasks(const Gpu *g, const FlashPlan &plan, int n_tokens, int n_spans) {
    int group = plan.heads / plan.kv_heads;
    if (plan.top_k) return n_tokens * CEIL_DIV(group, task_queries(plan)) + extra_tasks(g, plan);
    return n_spans + n_tokens * group / task_queries(plan) + extra_tasks(g, plan);
}

// Cuts the queries of some tokens of one span into tasks. The last see the most keys, so they are put first.
static void cut_tokens(std::vector<FlashTask> &tasks, const FlashPlan &plan, const Batch *batch, int first,
                       int n_tokens) {
    int group = plan.heads / plan.kv_heads;
    int count = n_tokens * group;
    int size = task_queries(plan);

    for (int i = CEIL_DIV(count, size) - 1; i >= 0; i--) {
        FlashTask task = {};
        task.span = batch->tokens[first].span;
        task.first = first * group + i * size;
        task.n_queries = MIN(count - i * size, size);

        // Its keys run from the oldest that its first query sees to its last query's own.
        int first_position = batch->tokens[task.first / group].position;
        int last_position = batch->tokens[(task.first + task.n_queries - 1) / group].position;
        int oldest = plan.window ? MAX(first_position + 1 - plan.window, 0) : 0;
        task.begin = oldest / PAGE_TOKENS * PAGE_TOKENS;
        task.end = plan.top_k ? MIN(last_position + 1, plan.top_k) : last_position + 1;
        tasks.push_back(task);
    }
}

// A span's tokens read the same keys, and so can share a task. But an indexer gives each token its own.
static std::vector<FlashTask> cut_queries(const FlashPlan &plan, const Batch *batch) {
    std::vector<FlashTask> tasks;
    if (plan.top_k) {
        for (int t = batch->n_tokens - 1; t >= 0; t--) cut_tokens(tasks, plan, batch, t, 1);
    } else {
        for (int s = 0; s < batch->n_spans; s++)
            cut_tokens(tasks, plan, batch, batch->spans[s].first, batch->spans[s].count);
    }
    return tasks;
}

static int pages_of(const FlashTask &task) { return CEIL_DIV(task.end - task.begin, PAGE_TOKENS); }

// A step's tasks: those of cut_queries, with their keys cut too if they have more than their share.
static std::vector<FlashTask> plan_tasks(const Gpu *g, const FlashPlan &plan, const Batch *batch) {
    std::vector<FlashTask> uncut = cut_queries(plan, batch);
    int64_t all_pages = 0;
    for (const FlashTask &whole : uncut) all_pages += pages_of(whole);
    int share = (int)MAX(CEIL_DIV(all_pages, extra_tasks(g, plan)), 4);

    // Cut each into parts of nearly equal length.
    std::vector<FlashTask> tasks;
    int slots = 0;  // in the end, fewer than most_parts
    for (const FlashTask &whole : uncut) {
        int pages = pages_of(whole);
        FlashTask task = whole;
        task.n_parts = CEIL_DIV(pages, share);
        task.first_slot = slots;
        if (task.n_parts > 1) slots += task.n_parts;

        for (int part = 0; part < task.n_parts; part++) {
            task.part = part;
            task.begin = whole.begin + pages * part / task.n_parts * PAGE_TOKENS;
            task.end = MIN(whole.begin + pages * (part + 1) / task.n_parts * PAGE_TOKENS, whole.end);
            tasks.push_back(task);
        }
    }

    // The kernel that merges wide parts looks for them only at the front.
    if (plan.wide)
        std::stable_partition(tasks.begin(), tasks.end(),
                              [](const FlashTask &task) { return task.n_parts > 1; });

    // Spare tasks fill the rest of the grid.
    tasks.resize(most_tasks(g, plan, batch->n_tokens, batch->n_spans));
    return tasks;
}

static FlashPlan plan_of(const Attention *w) {
    bool wide = w->head_size > NARROW_HEAD;
    return {.heads = w->heads,
            .kv_heads = w->kv_heads,
            .window = w->window,
            .wide = wide,
            .top_k = 0,
            .tasks = NULL};
}

// The backend's own copy of a plan, which has the running step's tasks; or NULL.
static const FlashPlan *find_plan(const Gpu *g, const FlashPlan &wanted) {
    for (const FlashPlan &plan : g->plans) {
        bool same_heads =
            plan.heads == wanted.heads && plan.kv_heads == wanted.kv_heads && plan.wide == wanted.wide;
        if (same_heads && plan.window == wanted.window && plan.top_k == wanted.top_k) return &plan;
    }
    return NULL;
}

static const FlashPlan *require_plan(Gpu *g, const FlashPlan &wanted) {
    const FlashPlan *plan = find_plan(g, wanted);
    if (!plan) error_set(&g->fault, "attention of a shape that it was not opened for");
    return plan;
}

static int blocks_for(const Gpu *g, const FlashPlan *plan) {
    return most_tasks(g, *plan, g->batch->n_tokens, g->batch->n_spans) * plan->kv_heads;
}

static void attend_to_wide_heads(Gpu *g, Rows out, const AttentionArgs &args,
                                 const FlashPlan *plan);  // part 11

static void gpu_attend(Backend *b, Rows out, Rows qkv, const Attention *w) {
    Gpu *g = (Gpu *)b;
    const FlashPlan *plan = require_plan(g, plan_of(w));
    if (!plan) return;
    AttentionArgs args = attention_args(g, qkv, w);
    if (plan->wide) return attend_to_wide_heads(g, out, args, plan);

    FlashKernel flash = flash_for(g, w);
    launch(g, flash.kernel, blocks_for(g, plan), TASK_THREADS, flash.shared_bytes, out, args, plan->tasks,
           g->scratch);
}

// ---- 10. DeltaNet -----------------------------------------------------------

// mixed[t][c] = silu(the sum over i of taps[i][c] input[t - past + i][c])        mixed (T, M)
//
// One thread for each channel of each token, and the bound is latency. The inputs from before a span are in
// its window, which the span may also overwrite. So all that touches windows falls to the thread of its first
// token: the first few outputs, and then the saves in order.
static __global__ void convolve(Rows mixed, Rows projected, const float *taps, float *windows, int n_taps,
                                GpuBatch batch) {
    begin_kernel();
    int M = mixed.width;
    int channel = (int)blockIdx.y * BLOCK + thread();
    int past = n_taps - 1;
    Span span = batch.spans[batch.tokens[blockIdx.x].span];
    int own = (int)blockIdx.x - span.first;  // tokens are counted from the span's first
    if (channel >= M || (own > 0 && own < past)) return;

    // This channel's input at token t. Before the span it is in the window, or 0 in a new sequence.
    auto window = [&](int slot, int i) { return windows + ((size_t)slot * past + i) * M + channel; };
    auto input = [&](int t) {
        if (t >= 0) return row_of<float>(projected, span.first + t)[channel];
        return span.state == NO_SLOT ? 0 : *window(span.state, past + t);
    };

    // Make this token's output. The first token's thread goes on through all that read the window.
    for (int t = own; t < span.count && (t == own || t < past); t++) {
        float sum = 0;
        for (int i = 0; i < n_taps; i++) sum += taps[i * M + channel] * input(t - past + i);
        row_of<float>(mixed, span.first + t)[channel] = silu(sum);
    }

    // That thread then saves the last few inputs, wherever a token asks for it. The host has listed those.
    if (own > 0) return;
    for (int t = batch.next_save[span.first]; t < span.first + span.count; t = batch.next_save[t + 1]) {
        int slot = batch.tokens[t].save;
        for (int i = 0; i < past; i++) *window(slot, i) = input(t - span.first + 1 - past + i);
    }
}

static void gpu_convolve(Backend *b, Rows mixed, Rows projected, const DeltaNet *w) {
    Gpu *g = (Gpu *)b;
    dim3 grid(mixed.count, CEIL_DIV(mixed.width, BLOCK));
    launch(g, convolve, grid, BLOCK, 0, mixed, projected, w->conv, w->conv_history, w->conv_taps, g->sent);
}

/* The gated delta rule. For each token:   S *= decay;   S += k (beta (v - S'k))';   o = S'q
 *
 * The idea. A head's state S (Dk, Dv) stays in registers for a whole span, so it is read once and written
 * only where a token saves it. The tokens must go one after another, but the columns of S are independent. So
 * a head is spread over several blocks, and even one prompt fills the card. Only the norm at the end needs a
 * whole head, and that is a second kernel.
 *
 * The tile. A block has 32 columns. Eight lanes share two of them, and so need only shuffles for their sums.
 * In memory each column is contiguous. The tokens go by in rounds of 16: each eight lanes prepare one, and
 * then all step through them all, while the next round's inputs are on their way.
 *
 * The bound. In decoding it is reading and writing S. In a prompt it is the arithmetic, one token after
 * another. */

constexpr int DELTA_SIZE = 128;    // the largest Dk and Dv
constexpr int DELTA_COLUMNS = 32;  // of a block
constexpr int DELTA_ROUND = 16;    // tokens
constexpr int DELTA_THREADS = 8 * DELTA_ROUND;

// A lane's rows of q, of k or of one column of S: every eighth group of four.
constexpr int COLUMN_FOURS = DELTA_SIZE / (8 * 4);
using StateColumn = float4[COLUMN_FOURS];

struct DeltaArgs {
    Rows out, mixed, projected;
    DeltaNet w;
    GpuBatch batch;

    // Token t's v in one head. Between the two kernels, its o lies there instead.
    MEMBER float *values(int t, int head) const {
        return row_of<float>(mixed, t) + 2 * w.key_heads * w.key_size + head * w.value_size;
    }
};

struct DeltaInputs {  // a lane's eighth of what one token brings to a block, padded with zeros
    StateColumn q, k;
    float4 v;
    float a, b;
    int save;
};

struct alignas(16) DeltaToken {  // the whole of it, prepared, in shared memory
    float4 q[DELTA_SIZE / 4], k[DELTA_SIZE / 4];
    float v[DELTA_COLUMNS];
    float o[8][DELTA_COLUMNS + 4];  // each of the eight lanes' parts. The padding spreads them over the banks
    float decay, beta;
    int save;
};

DEVICE int first_column() { return (int)blockIdx.z * DELTA_COLUMNS; }  // of this block
DEVICE int own_column() { return thread() / 8 * 2; }  // the first of this lane's two, from there

// Only loads, so that nothing waits for them until prepare_token.
DEVICE DeltaInputs fetch_token(const DeltaArgs &args, int t, int head) {
    int Hk = args.w.key_heads;
    int Hv = args.w.value_heads;
    int Dk = args.w.key_size;
    int Dv = args.w.value_size;
    DeltaInputs in = {};

    // Hv / Hk value heads share each head of q and k, which lie Hk Dk apart.
    const float *q = row_of<float>(args.mixed, t) + head / (Hv / Hk) * Dk;
    UNROLLED for (int i = 0; i < COLUMN_FOURS; i++) {
        int row = 4 * (8 * i + lane() % 8);
        if (row < Dk) in.q[i] = *(const float4 *)(q + row);
        if (row < Dk) in.k[i] = *(const float4 *)(q + Hk * Dk + row);
    }
    int column = first_column() + lane() % 8 * 4;
    if (column < Dv) in.v = *(const float4 *)(args.values(t, head) + column);

    // a (Hv) and b (Hv) come last in the projection.
    const float *a = row_of<float>(args.projected, t) + args.mixed.width + Hv * Dv;
    in.a = a[head];
    in.b = a[Hv + head];
    in.save = args.batch.tokens[t].save;
    return in;
}

// Eight lanes write a vector, scaled to the given length.
DEVICE void store_with_length(float4 *to, const StateColumn &x, float length) {
    float squares = 0;
    UNROLLED for (int i = 0; i < COLUMN_FOURS; i++) squares = add_dot(squares, x[i], x[i]);
    float scale = length * rsqrtf(lanes_sum<8>(squares) + 1e-6f);
    UNROLLED for (int i = 0; i < COLUMN_FOURS; i++) to[8 * i + lane() % 8] = scale * x[i];
}

// Eight lanes work out all of a token that does not depend on S.
DEVICE void prepare_token(DeltaToken &token, const DeltaInputs &in, const DeltaNet &w, int head) {
    // k gets the length 1, and q the length 1 / sqrt(Dk).
    store_with_length(token.q, in.q, rsqrtf((float)w.key_size));
    store_with_length(token.k, in.k, 1);
    ((float4 *)token.v)[lane() % 8] = in.v;
    if (lane() % 8 > 0) return;

    // The token itself chooses how much to forget and how firmly to write, each from 0 to 1.
    float rate = in.a + w.dt_bias[head];
    float softplus = rate > 20 ? rate : log1pf(expf(rate));
    token.decay = expf(-expf(w.a_log[head]) * softplus);
    token.beta = sigmoid(in.b);
    token.save = in.save;
}

// One token of the delta rule, on this lane's two columns.
DEVICE void update_columns(StateColumn (&state)[2], DeltaToken &token) {
    // Fetch the same rows of q and k.
    StateColumn q, k;
    UNROLLED for (int i = 0; i < COLUMN_FOURS; i++) {
        q[i] = token.q[8 * i + lane() % 8];
        k[i] = token.k[8 * i + lane() % 8];
    }
    float decay = token.decay;
    float beta = token.beta;

    float o[2] = {};
    UNROLLED for (int j = 0; j < 2; j++) {
        // What S recalls for k, once it has decayed, and how far that is to move towards v.
        float recalled = 0;
        UNROLLED for (int i = 0; i < COLUMN_FOURS; i++) recalled = add_dot(recalled, state[j][i], k[i]);
        float correction = beta * (token.v[own_column() + j] - decay * lanes_sum<8>(recalled));

        // Decay the column, correct it and ask it q, in one pass.
        UNROLLED for (int i = 0; i < COLUMN_FOURS; i++) {
            state[j][i] = decay * state[j][i] + correction * k[i];
            o[j] = add_dot(o[j], state[j][i], q[i]);
        }
    }

    // The next token does not need o, so it should not wait for that sum too.
    *(float2 *)&token.o[lane() % 8][own_column()] = make_float2(o[0], o[1]);
}

// Eight lanes add up the parts of token t's o, and write it over the same columns of v.
DEVICE void finish_token(const DeltaToken &token, const DeltaArgs &args, int t, int head) {
    float4 o = {};
    UNROLLED for (int part = 0; part < 8; part++) o = o + ((const float4 *)token.o[part])[lane() % 8];
    int column = first_column() + lane() % 8 * 4;
    if (column < args.w.value_size) *(float4 *)(args.values(t, head) + column) = o;
}

enum StateMove { RESTORE_STATE, SAVE_STATE };

// Copies this lane's share of S from a slot, or to one.        states (slots, Hv, Dv, Dk)
template <StateMove MOVE>
DEVICE void move_columns(StateColumn (&state)[2], const DeltaArgs &args, int slot, int head) {
    if (slot == NO_SLOT) return;
    int Dk = args.w.key_size;
    int Dv = args.w.value_size;
    int fours = Dk / 4;
    float4 *saved = (float4 *)args.w.states + ((size_t)slot * args.w.value_heads + head) * Dv * fours;

    UNROLLED for (int n = 0; n < 2 * COLUMN_FOURS; n++) {
        int j = n % 2;
        int i = n / 2;
        int column = first_column() + own_column() + j;
        int four = 8 * i + lane() % 8;
        if (column >= Dv || four >= fours) continue;

        float4 *cells = saved + column * fours + four;
        if (MOVE == SAVE_STATE) {
            *cells = state[j][i];
        } else {
            state[j][i] = *cells;
        }
    }
}

// One block for each span, value head and 32 columns.
static __global__ void __launch_bounds__(DELTA_THREADS, 4) delta_rule(DeltaArgs args) {
    begin_kernel();
    int head = (int)blockIdx.y;
    Span span = args.batch.spans[blockIdx.x];
    int end = span.first + span.count;
    DeltaToken *round = (DeltaToken *)shared_memory();
    int own = thread() / 8;  // the token of each round that this lane helps to prepare

    // Send for the first round's inputs, and for S. A new sequence has no slot, and starts from zeros.
    DeltaInputs inputs = {};
    if (span.first + own < end) inputs = fetch_token(args, span.first + own, head);
    StateColumn state[2] = {};
    move_columns<RESTORE_STATE>(state, args, span.state, head);

    for (int first = span.first; first < end; first += DELTA_ROUND) {
        // Prepare this round, and send for the next.
        prepare_token(round[own], inputs, args.w, head);
        __syncthreads();
        int next = first + DELTA_ROUND + own;
        if (next < end) inputs = fetch_token(args, next, head);

        // All lanes take their columns through the tokens, in order.
        int n = min(end - first, DELTA_ROUND);
        for (int i = 0; i < n; i++) {
            update_columns(state, round[i]);
            move_columns<SAVE_STATE>(state, args, round[i].save, head);
        }
        __syncthreads();

        // Each eight finish the token that they prepared.
        if (own < n) finish_token(round[own], args, first + own, head);
    }
}

// out = RMSNorm(o) * silu(z), head by head.
//
// One warp for each head of each token. The bound is latency in decoding, and memory in a prompt.
static __global__ void norm_and_gate(DeltaArgs args) {
    constexpr int PER_LANE = DELTA_SIZE / 32;
    begin_kernel();
    int t = (int)blockIdx.x;
    int head = (int)blockIdx.y * (BLOCK / 32) + warp();
    if (head >= args.w.value_heads) return;
    int Dv = args.w.value_size;
    const float *o = args.values(t, head);
    const float *z = row_of<float>(args.projected, t) + args.mixed.width + head * Dv;

    // Weigh and gate the channels, and add up their squares.
    float y[PER_LANE];
    float squares = 0;
    UNROLLED for (int j = 0; j < PER_LANE; j++) {
        int i = lane() + 32 * j;
        y[j] = i < Dv ? o[i] * args.w.norm.weight[i] * silu(z[i]) : 0;
        squares += i < Dv ? o[i] * o[i] : 0;
    }

    // Scale them, and round them for the matmul that follows.
    float scale = rsqrtf(lanes_sum(squares) / (float)Dv + args.w.norm.epsilon);
    UNROLLED for (int j = 0; j < PER_LANE; j++) {
        int i = lane() + 32 * j;
        if (i < Dv) row_of<__half>(args.out, t)[head * Dv + i] = narrow(scale * y[j]);
    }
}

static void gpu_delta_rule(Backend *b, Rows out, Rows mixed, Rows projected, const DeltaNet *w) {
    Gpu *g = (Gpu *)b;
    DeltaArgs args = {.out = out, .mixed = mixed, .projected = projected, .w = *w, .batch = g->sent};
    drop_packings(&args.w.in);
    drop_packings(&args.w.out);
    dim3 grid(g->batch->n_spans, w->value_heads, CEIL_DIV(w->value_size, DELTA_COLUMNS));
    launch(g, delta_rule, grid, DELTA_THREADS, DELTA_ROUND * sizeof(DeltaToken), args);
    launch(g, norm_and_gate, dim3(out.count, CEIL_DIV(w->value_heads, BLOCK / 32)), BLOCK, 0, args);
}

// ---- 11. Wide heads ---------------------------------------------------------
/* Flash attention for heads of up to 512 channels: Gemma 4's largest, and latent attention's.
 *
 * The idea. In part 9 a warp keeps its queries' whole output in registers, and 512 channels would not fit.
 * So four warps share 16 queries, and each has a quarter of the channels: of the queries, of the keys and of
 * the values. That gives each only a quarter of every score. They add those up through shared memory, and
 * from there on each does what a warp of part 9 does for a head of 128.
 *
 * A row of a latent cache is both key and value, and is read once. As a key it has up to 64 more channels,
 * those that RoPE has turned, of which each warp takes 16:
 *
 *     |   quarter 0   |   quarter 1   |   quarter 2   |   quarter 3   | 0 | 1 | 2 | 3 |
 *     '-------------------------- the value --------------------------'
 *     '---------------------------------- the key ------------------------------------'
 *
 * The tile. Eight warps take a task of 32 queries. Shared memory has room for only two stages of 32 rows, so
 * keys and values take turns in the ring: the values are on their way while the keys are scored. Each row is
 * looked up on its own, and so the rows may be any that an indexer has listed.
 *
 * The bound. In decoding it is memory, and a long past is cut as in part 9. But these parts are too large for
 * one block to merge, so a second kernel shares that out. In a prompt it is the loads from shared memory. */

constexpr int QUARTER = WIDE_HEAD / 4;
constexpr int QUARTER_CHUNKS = QUARTER / 8;
constexpr int MOST_ROTATED = 64;                                    // channels, after a latent
constexpr int WIDE_PART = WIDE_QUERIES * Flash<WIDE_HEAD>::RESULT;  // float4s
static_assert(BLOCK == 32 * 4 * WIDE_QUERIES / 16 && BLOCK == 8 * PAGE_TOKENS);

enum WideCache { OF_F16, OF_FP8, OF_LATENTS };

struct Listed {            // an indexer's choice
    const int *positions;  // (T, top_k)
    int top_k;             // 0 without an indexer
};

// 32 keys, or values, or latents, in shared memory: as f16, with a swizzle...
struct WideTile {
    uint4 quarters[4][PAGE_TOKENS * QUARTER_CHUNKS];
    uint4 rotated[PAGE_TOKENS * MOST_ROTATED / 8];
};

// ...or as they come from an FP8 cache.
struct WideFp8Tile {
    uint4 quarters[4][PAGE_TOKENS * QUARTER / 16];
    float scales[PAGE_TOKENS];
};

DEVICE int own_quarter() { return warp() % 4; }
DEVICE int first_query() { return warp() / 4 * 16; }  // of this warp, in its task

// Eight threads start to copy a row of the tile from row `within` of a page: D channels, and then r that are
// rotated. Zeros pad both, and take the place of a row that is not `real`.
DEVICE void copy_row(WideTile &to, const char *page, int within, bool real, int D, int r) {
    int row = thread() / 8;
    const uint4 *from = (const uint4 *)page + within * (D + r) / 8;
    UNROLLED for (int first = 0; first < WIDE_HEAD / 8; first += 8) {
        int chunk = first + thread() % 8;
        bool exists = real && 8 * chunk < D;
        uint4 *quarter = to.quarters[first / QUARTER_CHUNKS];
        copy_async(chunk_at<QUARTER_CHUNKS>(quarter, 0, first % QUARTER_CHUNKS, row, thread() % 8),
                   exists ? from + chunk : from, exists);
    }

    if (r == 0) return;
    int chunk = thread() % 8;
    bool exists = real && 8 * chunk < r;
    copy_async(chunk_at<MOST_ROTATED / 8>(to.rotated, row, chunk), exists ? from + D / 8 + chunk : from,
               exists);
}

DEVICE void copy_row(WideFp8Tile &to, const char *page, int within, bool real, int D, int) {
    int row = thread() / 8;
    const uint4 *from = (const uint4 *)page + within * D / 16;
    UNROLLED for (int quarter = 0; quarter < 4; quarter++) {
        int chunk = 8 * quarter + thread() % 8;
        bool exists = real && 16 * chunk < D;
        copy_async(&to.quarters[quarter][thread()], exists ? from + chunk : from, exists);
    }
    if (thread() % 8 == 0)
        copy_float_async(&to.scales[row], (const float *)(page + PAGE_TOKENS * D) + within);
}

using ScoreParts = float4[BLOCK / 32][4][32];  // each warp's four fragments, of its own quarter of the sums

// A block's shared memory.
template <WideCache CACHE>
struct WideMemory {
    WideTile ring[2];
    ScoreParts score_parts;

    MEMBER WideTile &in_f16(int turn) { return ring[turn & 1]; }
};

template <>
struct WideMemory<OF_FP8> {
    WideTile widened;
    WideFp8Tile ring[2];
    ScoreParts score_parts;

    MEMBER WideTile &in_f16(int turn) {
        WideFp8Tile &tile = ring[turn & 1];
        UNROLLED for (int i = 0; i < 4; i++) {
            widen_page<QUARTER, BLOCK>(widened.quarters[i], tile.quarters[i], tile.scales);
        }
        __syncthreads();
        return widened;
    }
};

// Fills the ring of two stages, with keys and values by turns, or with latents.
template <WideCache CACHE>
struct WidePipeline {
    static constexpr int TURNS = CACHE == OF_LATENTS ? 1 : 2;  // for each 32 positions

    const AttentionArgs &args;
    WideMemory<CACHE> &memory;
    const int *pages;  // of the sequence
    const int *list;   // of the positions that the token reads, or NULL for all in order
    int kv_head;
    int begin, end;  // the task's

    MEMBER int place(int turn) const { return begin + turn / TURNS * PAGE_TOKENS; }
    MEMBER bool has(int turn) const { return place(turn) < end; }

    MEMBER void copy_and_commit(int turn) const {
        if (has(turn)) {
            // Find this thread's row. Past the last, that one stands in, for its address and its scale.
            int own = place(turn) + thread() / 8;
            int position = list ? list[min(own, end - 1)] : min(own, end - 1);
            uint16_t *cache = turn % TURNS ? args.w.values : args.w.keys;
            const char *page = args.page_in(cache, pages[position / PAGE_TOKENS], kv_head);

            int r = CACHE == OF_LATENTS ? args.w.rotated : 0;
            copy_row(memory.ring[turn & 1], page, position % PAGE_TOKENS, own < end, args.w.head_size, r);
        }
        commit_copies();
    }

    // Awaits a turn's tile, and sends for the next into the stage that has become free.
    MEMBER WideTile &take(int turn) const {
        await_copies<0>();
        __syncthreads();
        copy_and_commit(turn + 1);
        return memory.in_f16(turn);
    }
};

// A warp's channels of its 16 queries, as fragments of A. Shared memory has no room for them.
struct WideQueries {
    uint4 quarter[QUARTER / 16];
    uint4 rotated;
};

// The fragment of A that has the 16 channels from `first` on, of this lane's two heads. Zeros from `end` on.
DEVICE uint4 query_fragment(const float *const (&heads)[2], int first, int end) {
    auto word = [&](const float *head, int channel) -> uint32_t {
        if (channel >= end) return 0;
        float2 two = *(const float2 *)(head + channel);
        return pack(within_f16(two.x), within_f16(two.y));
    };
    int k = first + lane() % 4 * 2;
    return make_uint4(word(heads[0], k), word(heads[1], k), word(heads[0], k + 8), word(heads[1], k + 8));
}

// Scores a tile of keys in this warp's channels, and leaves the result for the other three to see.
template <WideCache CACHE>
DEVICE void score_quarter(ScoreParts &parts, const WideQueries &q, WideTile &keys) {
    float4 scores[4] = {};
    UNROLLED for (int i = 0; i < QUARTER / 16; i++) {
        score_channels<QUARTER_CHUNKS>(scores, q.quarter[i], keys.quarters[own_quarter()], 2 * i);
    }
    if (CACHE == OF_LATENTS)
        score_channels<MOST_ROTATED / 8>(scores, q.rotated, keys.rotated, 2 * own_quarter());
    UNROLLED for (int i = 0; i < 4; i++) parts[warp()][i][lane()] = scores[i];
}

// All four warps add the quarters in the same order, and so agree on the softmax to the bit.
DEVICE void add_quarters(float4 (&scores)[4], const ScoreParts &parts) {
    int first = warp() - own_quarter();
    UNROLLED for (int quarter = 0; quarter < 4; quarter++) {
        UNROLLED for (int i = 0; i < 4; i++) scores[i] = scores[i] + parts[first + quarter][i][lane()];
    }
}

// One block for each task and key head.
template <WideCache CACHE>
static __global__ void __launch_bounds__(BLOCK, 1)
    attend_wide(Rows out, const __grid_constant__ AttentionArgs args, Listed listed, const FlashTask *tasks,
                Scratch scratch) {
    let_next_start();

    // Find the task while the kernel before still fills the cache.
    int G = args.w.kv_heads;
    int kv_head = (int)blockIdx.x % G;
    int group = args.w.heads / G;
    FlashTask task = tasks[blockIdx.x / G];
    const int *pages = args.batch.spans[task.span].pages;
    await_previous();
    if (task.n_queries == 0) return;

    // Send for the first tile. With an indexer, all of a task's queries are of one token.
    auto &memory = *(WideMemory<CACHE> *)shared_memory();
    const int *list = listed.top_k ? listed.positions + (size_t)(task.first / group) * listed.top_k : NULL;
    WidePipeline<CACHE> pipeline = {args, memory, pages, list, kv_head, task.begin, task.end};
    pipeline.copy_and_commit(0);

    // Meanwhile find this lane's two queries. For the mask, a token stands at the end of its list.
    const float *heads[2];
    int own[2];
    UNROLLED for (int r = 0; r < 2; r++) {
        int q = task.first + min(first_query() + lane() / 4 + 8 * r, task.n_queries - 1);
        heads[r] = args.query_head(q / group, kv_head * group + q % group);
        own[r] = list ? task.end - 1 : args.batch.tokens[q / group].position;
    }

    // Fetch the warp's channels of them.
    int D = args.w.head_size;
    WideQueries queries = {};
    UNROLLED for (int i = 0; i < QUARTER / 16; i++) {
        queries.quarter[i] = query_fragment(heads, own_quarter() * QUARTER + 16 * i, D);
    }
    if (CACHE == OF_LATENTS)
        queries.rotated = query_fragment(heads, D + 16 * own_quarter(), D + args.w.rotated);

    float scale = LOG2_E * args.w.scale;
    unsigned window = args.w.window ? args.w.window : INT32_MAX;
    bool has_queries = first_query() < task.n_queries;  // else this warp only copies
    Flash<QUARTER> f = {.values = {}, .largest = {-INFINITY, -INFINITY}, .total = {}};

    for (int turn = 0; pipeline.has(turn); turn += pipeline.TURNS) {
        WideTile &keys = pipeline.take(turn);
        if (has_queries) score_quarter<CACHE>(memory.score_parts, queries, keys);

        // The quarters must all be there before they are added. To take the values is a barrier too.
        if (CACHE == OF_LATENTS) __syncthreads();
        WideTile &values = CACHE == OF_LATENTS ? keys : pipeline.take(turn + 1);
        if (!has_queries) continue;

        // Turn the scores into weights, and add this warp's channels of the values in those weights.
        int place = pipeline.place(turn);
        float4 scores[4] = {};
        add_quarters(scores, memory.score_parts);
        softmax_page(f, scores, {own[0] - place, own[1] - place}, window, scale);
        add_values(f, scores, values.quarters[own_quarter()]);
    }

    // Hand in this part. An only part goes through shared memory, and is finished here.
    static_assert(WIDE_PART * sizeof(float4) <= sizeof memory);
    float4 *part = (float4 *)shared_memory();
    if (task.n_parts > 1) part = scratch.parts + (slot_of(task, kv_head, G) + task.part) * WIDE_PART;
    __syncthreads();
    write_part<WIDE_HEAD>(part, f, first_query(), own_quarter() * QUARTER, task.n_queries);
    __syncthreads();
    if (task.n_parts == 1) merge_parts<WIDE_HEAD, WIDE_QUERIES>(out, part, args, task, kv_head);
}

// Finishes the tasks that were cut. Each of n parts has a block again, which takes every n-th query, with one
// thread for each four channels.
static __global__ void merge_wide(Rows out, const __grid_constant__ AttentionArgs args,
                                  const FlashTask *tasks, Scratch scratch) {
    begin_kernel();
    int G = args.w.kv_heads;
    int kv_head = (int)blockIdx.x % G;
    FlashTask task = tasks[blockIdx.x / G];
    if (task.n_parts < 2 || 4 * thread() >= args.w.head_size) return;

    const float4 *parts = scratch.parts + slot_of(task, kv_head, G) * WIDE_PART;
    for (int row = task.part; row < task.n_queries; row += task.n_parts)
        merge_four<WIDE_HEAD, WIDE_QUERIES>(out, parts, args, task, kv_head, row, thread());
}

template <WideCache CACHE>
static void run_wide(Gpu *g, Rows out, const AttentionArgs &args, const FlashPlan *plan,
                     const int *positions) {
    int blocks = blocks_for(g, plan);
    Listed listed = {.positions = positions, .top_k = plan->top_k};
    launch(g, attend_wide<CACHE>, blocks, BLOCK, sizeof(WideMemory<CACHE>), out, args, listed, plan->tasks,
           g->scratch);

    int may_be_cut = MIN(blocks, most_parts(g, *plan) * plan->kv_heads);
    launch(g, merge_wide, may_be_cut, WIDE_HEAD / 4, 0, out, args, plan->tasks, g->scratch);
}

static void attend_to_wide_heads(Gpu *g, Rows out, const AttentionArgs &args, const FlashPlan *plan) {
    if (args.w.fp8_cache) {
        run_wide<OF_FP8>(g, out, args, plan, NULL);
    } else {
        run_wide<OF_F16>(g, out, args, plan, NULL);
    }
}

// ---- 12. Latents ------------------------------------------------------------
/* Latent attention has a small matrix for each head, before its attention and after. The indexer of part 13
 * multiplies a token's queries by all its keys. Both are thin products: short f16 rows from memory, each used
 * once, against a few inputs that all rows share.
 *
 * So only the inputs go to shared memory. A warp takes 16 rows straight into its registers, as A. The order
 * of a dot product's terms is free, so lane 4 g + t takes chunk t of every four, of row g and of input g:
 * whole chunks are loaded, and no ldmatrix is needed. The bound is reading the rows. */

constexpr int THIN_INPUTS = 32;  // that a warp multiplies at once

// The chunks from one input to the next in shared memory. Two inputs are read at once, four chunks of each,
// and this keeps them in different banks.
static __host__ __device__ int thin_stride(int cols) { return CEIL_DIV(cols, 64) * 8 + 4; }

static int thin_bytes(int n_inputs, int cols) { return CEIL_DIV(n_inputs, 8) * 8 * thin_stride(cols) * 16; }

// Puts n inputs in shared memory, as f16. Input i begins at number first + i * step of `in`. Zeros pad them
// to a multiple of 8 inputs, and of 32 columns.
DEVICE void stage_inputs(uint4 *tile, Rows in, size_t first, int step, int n, int cols) {
    int fours = CEIL_DIV(cols, 32) * 8;
    for (int i = thread(); i < CEIL_DIV(n, 8) * 8 * fours; i += BLOCK) {
        int input = i / fours;
        int four = i % fours;
        size_t from = (first + (size_t)input * step) / 4 + four;

        uint2 halves = {};
        if (input < n && 4 * four < cols)
            halves =
                in.type == F32 ? narrow(((const float4 *)in.data)[from]) : ((const uint2 *)in.data)[from];
        ((uint2 *)(tile + input * thin_stride(cols)))[four] = halves;
    }
    __syncthreads();
}

// sums (16, n) += rows (16, cols) times n inputs. Each fragment of the sums has eight inputs.
DEVICE void multiply_thin(float4 (&sums)[THIN_INPUTS / 8], const uint16_t *rows, const uint4 *inputs, int n,
                          int cols) {
    int g = lane() / 4;
    int chunks = cols / 8;
    const uint4 *upper = (const uint4 *)rows + g * chunks;
    const uint4 *lower = upper + 8 * chunks;

#pragma unroll 4  // so that eight loads are under way at once
    for (int first = 0; first < chunks; first += 4) {
        int chunk = first + lane() % 4;
        uint4 top = chunk < chunks ? upper[chunk] : uint4();
        uint4 bottom = chunk < chunks ? lower[chunk] : uint4();

        // A chunk in each lane is two mmas deep.
        UNROLLED for (int i = 0; i < THIN_INPUTS / 8; i++) {
            if (8 * i >= n) break;
            uint4 b = inputs[(8 * i + g) * thin_stride(cols) + chunk];
            mma(sums[i], make_uint4(top.x, bottom.x, top.y, bottom.y), b.x, b.y);
            mma(sums[i], make_uint4(top.z, bottom.z, top.w, bottom.w), b.z, b.w);
        }
    }
}

// out[t][h][r] = W[h][r] . in[t][h]        W (H, rows, cols) f16. A head of `out` or `in` may be longer
//
// The grid is (tiles of 32 tokens, tiles of 128 rows, heads), and each warp has 16 rows.
static __global__ void __launch_bounds__(BLOCK) matmul_heads(Rows out, Rows in, Matrix w) {
    begin_kernel();
    int heads = (int)gridDim.z;
    int head = (int)blockIdx.z;
    int rows = w.rows / heads;
    int first_row = ((int)blockIdx.y * (BLOCK / 32) + warp()) * 16;
    int first_token = (int)blockIdx.x * THIN_INPUTS;
    int n_tokens = min(out.count - first_token, THIN_INPUTS);

    uint4 *inputs = (uint4 *)shared_memory();
    size_t start = (size_t)first_token * in.width + head * (in.width / heads);
    stage_inputs(inputs, in, start, in.width, n_tokens, w.cols);
    if (first_row >= rows) return;

    float4 sums[THIN_INPUTS / 8] = {};
    const uint16_t *weights = (const uint16_t *)w.data + (size_t)(head * rows + first_row) * w.cols;
    multiply_thin(sums, weights, inputs, n_tokens, w.cols);

    // Of each fragment, a lane has two tokens in rows g and g + 8. The whole matrix has one scale.
    float unit = scales_of_row(w, 0)->own;
    auto store = [&](int token, int row, float sum) {
        if (token >= n_tokens) return;
        int column = head * (out.width / heads) + first_row + row;
        if (out.type == F32) row_of<float>(out, first_token + token)[column] = unit * sum;
        if (out.type == F16) row_of<__half>(out, first_token + token)[column] = narrow(unit * sum);
    };
    UNROLLED for (int i = 0; i < THIN_INPUTS / 8; i++) {
        int token = 8 * i + lane() % 4 * 2;
        store(token, lane() / 4, sums[i].x);
        store(token + 1, lane() / 4, sums[i].y);
        store(token, lane() / 4 + 8, sums[i].z);
        store(token + 1, lane() / 4 + 8, sums[i].w);
    }
}

static void gpu_matmul_heads(Backend *b, Rows out, Rows in, const Matrix *w, int heads) {
    Gpu *g = (Gpu *)b;
    if (w->type != F16) {
        error_set(&g->fault, "on a GPU the matrices of latent attention's heads must be floats");
        return;
    }
    dim3 grid(CEIL_DIV(out.count, THIN_INPUTS), CEIL_DIV(w->rows / heads, 16 * BLOCK / 32), heads);
    launch(g, matmul_heads, grid, BLOCK, thin_bytes(MIN(out.count, THIN_INPUTS), w->cols), out, in, *w);
}

struct LatentArgs {  // of the kernels that fill the two caches
    Latent w;
    GpuBatch batch;
    int n_tokens;

    MEMBER const float *rotation(int t) const {
        return rotation_of(batch, n_tokens, t, w.rope_offset, w.rotated);
    }

    // These caches have no heads. A position is one row, of (pages, PAGE_TOKENS, width).
    MEMBER uint16_t *cached_row(uint16_t *cache, int width, int t, int position) const {
        size_t page = batch.spans[batch.tokens[t].span].pages[position / PAGE_TOKENS];
        return cache + (page * PAGE_TOKENS + position % PAGE_TOKENS) * width;
    }
};

static LatentArgs latent_args(const Gpu *g, const Latent *w) {
    Latent layer = *w;
    Indexer &indexer = layer.indexer;
    for (Linear *linear :
         {&layer.q_down, &layer.q_up, &layer.kv_down, &layer.out, &indexer.q, &indexer.key_and_weights})
        drop_packings(linear);
    return {.w = layer, .batch = g->sent, .n_tokens = g->batch->n_tokens};
}

// RoPE by one warp, on at most 64 channels. Lane i has both channels of pair i, so `to` may be `from`.
DEVICE void rotate_pairs(float *to, const float *from, const float *rotation, int rotated, bool neighbours) {
    int pairs = rotated / 2;
    if (lane() < pairs) {
        int first = neighbours ? 2 * lane() : lane();
        int second = neighbours ? 2 * lane() + 1 : pairs + lane();
        float cosine = rotation[lane()];
        float sine = rotation[pairs + lane()];
        float x = from[first];
        float y = from[second];
        to[first] = x * cosine - y * sine;
        to[second] = y * cosine + x * sine;
    }
    __syncwarp();
}

// A warp loads a head, of which each lane takes every 32nd channel.
template <int N>
DEVICE void load_head(float (&x)[N], const float *head, int D) {
    UNROLLED for (int j = 0; j < N; j++) x[j] = lane() + 32 * j < D ? head[lane() + 32 * j] : 0;
}

// Turns the end of each query into that of `absorbed`, and appends the token's row to the latent cache.
//
// One warp for each head of each token, and one more for its latent. The bound is latency.
static __global__ void store_latent(Rows absorbed, Rows q, Rows kv, const __grid_constant__ LatentArgs args) {
    begin_kernel();
    const Latent &w = args.w;
    int t = (int)blockIdx.x;
    int head = (int)blockIdx.y * (BLOCK / 32) + warp();
    int R = w.rank;
    int r = w.rotated;

    // An absorbed query has K'q already. Its last r channels are the query's own, turned.
    if (head < w.heads) {
        const float *end = row_of<float>(q, t) + head * (w.plain_size + r) + w.plain_size;
        rotate_pairs(row_of<float>(absorbed, t) + head * (R + r) + R, end, args.rotation(t), r, w.neighbours);
    }
    if (head != w.heads) return;

    // Norm the latent, and turn the r channels that follow it.
    float *row = row_of<float>(kv, t);
    float latent[WIDE_HEAD / 32], turned[MOST_ROTATED / 32];
    load_head(latent, row, R);
    norm_head(latent, w.kv_norm, R);
    rotate_pairs(row + R, row + R, args.rotation(t), r, w.neighbours);
    load_head(turned, row + R, r);

    // As in rotate_and_store, a NaN moves out of the value, to where it is only a key.
    if (any_nan(latent)) {
        turned[0] = NAN;
        UNROLLED for (int j = 0; j < WIDE_HEAD / 32; j++) latent[j] = 0;
    }

    uint16_t *cached = args.cached_row(w.cache, R + r, t, args.batch.tokens[t].position);
    store_f16((char *)cached, 0, latent, R);
    store_f16((char *)(cached + R), 0, turned, r);
}

static void gpu_store_latent(Backend *b, Rows absorbed, Rows q, Rows kv, const Latent *w) {
    Gpu *g = (Gpu *)b;
    dim3 grid(kv.count, CEIL_DIV(w->heads + 1, BLOCK / 32));
    launch(g, store_latent, grid, BLOCK, 0, absorbed, q, kv, latent_args(g, w));
}

static FlashPlan plan_of(const Latent *w) {
    return {.heads = w->heads,
            .kv_heads = 1,
            .window = 0,
            .wide = true,
            .top_k = w->indexer.top_k,
            .tasks = NULL};
}

// With its queries absorbed, latent attention is grouped-query attention with a single group.
static void gpu_attend_latent(Backend *b, Rows out, Rows absorbed, const int *positions, const Latent *w) {
    Gpu *g = (Gpu *)b;
    const FlashPlan *plan = require_plan(g, plan_of(w));
    if (!plan) return;

    AttentionArgs args = {};
    args.qkv = absorbed;
    args.w.heads = w->heads;
    args.w.kv_heads = 1;
    args.w.head_size = w->rank;
    args.w.rotated = w->rotated;
    args.w.scale = w->scale;
    args.w.keys = w->cache;
    args.query_stride = latent_width(w);
    args.page_bytes = PAGE_TOKENS * latent_width(w) * (int)sizeof *w->cache;
    args.batch = g->sent;
    run_wide<OF_LATENTS>(g, out, args, plan, positions);
}

// ---- 13. The indexer --------------------------------------------------------
/* It lists, for each token, the top k positions of its past. The host never sees them, so a step stays one
 * CUDA graph. It takes three kernels:
 *
 *     store_index_key     turns the queries, and appends the token's key to the indexer's cache
 *     score_positions     score[p] = the sum, over its heads j, of weight[j] max(0, q[j] . key[p])
 *     select_positions    finds the k-th best score without sorting, and lists all that reach it
 *
 * A prompt's scores could fill gigabytes. So the last two take the tokens in rounds, with one for each SM. A
 * token with no more than k positions reads them all, and needs no scores. */

constexpr int MOST_INDEX_HEADS = 128;

// One warp for each head of q of each token, and one more for its key. The bound is latency.
static __global__ void store_index_key(Rows q, Rows k, const __grid_constant__ LatentArgs args) {
    constexpr int N = NARROW_HEAD / 32;
    begin_kernel();
    const Indexer &w = args.w.indexer;
    int t = (int)blockIdx.x;
    int head = (int)blockIdx.y * (BLOCK / 32) + warp();
    int Di = w.head_size;

    // The queries are turned where they lie.
    if (head < w.heads) {
        float *query = row_of<float>(q, t) + head * Di;
        rotate_pairs(query, query, args.rotation(t), args.w.rotated, w.neighbours);
    }
    if (head != w.heads) return;

    // The key has a LayerNorm: the RMSNorm of what is left when its mean is taken away...
    float *key = row_of<float>(k, t);
    float x[N];
    load_head(x, key, Di);
    float sum = 0;
    UNROLLED for (int j = 0; j < N; j++) sum += x[j];
    float mean = lanes_sum(sum) / (float)Di;
    UNROLLED for (int j = 0; j < N; j++) x[j] -= lane() + 32 * j < Di ? mean : 0;
    norm_head(x, {.weight = w.k_weight, .epsilon = 1e-6f}, Di);

    // ...plus a bias. It goes back to memory, where each channel can find its partner.
    UNROLLED for (int j = 0; j < N; j++) {
        int i = lane() + 32 * j;
        if (i < Di) key[i] = x[j] + w.k_bias[i];
    }
    __syncwarp();

    // Turn it, and append it to the cache.
    rotate_pairs(key, key, args.rotation(t), args.w.rotated, w.neighbours);
    load_head(x, key, Di);
    store_f16((char *)args.cached_row(w.keys, Di, t, args.batch.tokens[t].position), 0, x, Di);
}

// One warp scores 16 keys. Lanes 4 g to 4 g + 3 get the scores of keys g and g + 8.
DEVICE float2 score_keys(const uint16_t *keys, const uint4 *queries, const float *weights, const Indexer &w) {
    float2 score = {};
    for (int first = 0; first < w.heads; first += THIN_INPUTS) {
        float4 dots[THIN_INPUTS / 8] = {};
        multiply_thin(dots, keys, queries + first * thin_stride(w.head_size), w.heads - first, w.head_size);

        // Of each fragment, a lane has two heads.
        UNROLLED for (int i = 0; i < THIN_INPUTS / 8; i++) {
            int head = first + 8 * i + lane() % 4 * 2;
            float even = head < w.heads ? weights[head] : 0;
            float odd = head + 1 < w.heads ? weights[head + 1] : 0;
            score.x += even * fmaxf(dots[i].x, 0) + odd * fmaxf(dots[i].y, 0);
            score.y += even * fmaxf(dots[i].z, 0) + odd * fmaxf(dots[i].w, 0);
        }
    }
    return make_float2(lanes_sum<4>(score.x), lanes_sum<4>(score.y));
}

// scores[i] = those of token first_token + i, for each position up to its own.
//
// The grid is (tokens, blocks for each). It cannot grow with the past, so a token's warps take 16 positions
// each, in turn, until there are none left. In decoding the bound is reading the keys.
static __global__ void __launch_bounds__(BLOCK, 2)
    score_positions(Rows scores, Rows q, Rows k, int first_token, const __grid_constant__ LatentArgs args) {
    begin_kernel();
    const Indexer &w = args.w.indexer;
    int t = first_token + (int)blockIdx.x;
    int n = args.batch.tokens[t].position + 1;
    int block_begin = (int)blockIdx.y * (BLOCK / 32) * 16;
    if (n <= w.top_k || block_begin >= n) return;

    uint4 *queries = (uint4 *)shared_memory();
    stage_inputs(queries, q, (size_t)t * q.width, w.head_size, w.heads, w.head_size);
    const float *weights = row_of<float>(k, t) + w.head_size;  // (Hi)
    float *own = row_of<float>(scores, (int)blockIdx.x);

    // After the last position a page holds stale keys, whose scores are dropped.
    for (int first = block_begin + 16 * warp(); first < n; first += (int)gridDim.y * (BLOCK / 32) * 16) {
        float2 score = score_keys(args.cached_row(w.keys, w.head_size, t, first), queries, weights, w);
        int position = first + lane() / 4;
        if (lane() % 4 == 0 && position < n) own[position] = score.x;
        if (lane() % 4 == 0 && position + 8 < n) own[position + 8] = score.y;
    }
}

constexpr int SELECT_THREADS = 1024;
constexpr int DIGITS = 256;  // a Rank is taken a byte at a time

struct Selection {  // a block's shared memory
    int counts[DIGITS];
    Rank bar;    // its digits so far, and then zeros
    int wanted;  // of the entries that begin with those digits
    bool found;  // all of those are wanted
    int by_thread[SELECT_THREADS], by_warp[SELECT_THREADS / 32];
};

// A radix select: finds the bar that exactly k of n scores' ranks reach, digit by digit from the top. Each
// round counts, by their next digit, the entries that agree with the bar so far. Ranks differ even where
// scores are equal, so eight rounds always settle it, and three usually do.
DEVICE Rank find_bar(Selection &s, const float *scores, int n, int k) {
    Rank bar = 0;
    int wanted = k;
    for (int shift = 56;; shift -= 8) {
        if (thread() < DIGITS) s.counts[thread()] = 0;
        __syncthreads();

#pragma unroll 8  // so that eight loads are under way at once
        for (int i = thread(); i < n; i += SELECT_THREADS) {
            Rank digit = (rank_of(scores[i], i) ^ bar) >> shift;  // and above it, where the two disagree
            if (digit < DIGITS) atomicAdd(&s.counts[digit], 1);
        }
        __syncthreads();

        // Thread d looks at the digit d. It is the bar's if the last of the wanted entries has it.
        if (thread() < DIGITS) {
            int above = 0;
            for (int digit = thread() + 1; digit < DIGITS; digit++) above += s.counts[digit];
            if (above < wanted && wanted <= above + s.counts[thread()]) {
                s.bar = bar | (Rank)thread() << shift;
                s.wanted = wanted - above;
                s.found = s.wanted == s.counts[thread()];
            }
        }
        __syncthreads();

        bar = s.bar;
        wanted = s.wanted;
        if (s.found) return bar;
    }
}

// An exclusive prefix sum: the total of `count` over all of the block's threads before this one.
DEVICE int total_before(Selection &s, int count) {
    int in_warp = (int)lanes_sum((float)count);
    s.by_thread[thread()] = count;
    if (lane() == 0) s.by_warp[warp()] = in_warp;
    __syncthreads();

    int total = 0;
    for (int i = 0; i < warp(); i++) total += s.by_warp[i];
    for (int i = 32 * warp(); i < thread(); i++) total += s.by_thread[i];
    return total;
}

// positions[first_token + i] = the top k of scores[i]        positions (T, top_k)
//
// One block for each token. The scores are still in the card's cache, so the bound is one SM's loads.
static __global__ void __launch_bounds__(SELECT_THREADS, 1)
    select_positions(int *positions, Rows scores, int first_token, int top_k, GpuBatch batch) {
    begin_kernel();
    int t = first_token + (int)blockIdx.x;
    int n = batch.tokens[t].position + 1;
    int *list = positions + (size_t)t * top_k;
    if (n <= top_k) {
        for (int i = thread(); i < n; i += SELECT_THREADS) list[i] = i;
        return;
    }

    Selection &s = *(Selection *)shared_memory();
    const float *own = row_of<float>(scores, (int)blockIdx.x);
    Rank bar = find_bar(s, own, n, top_k);

    // Attention's last bits depend on the list's order, so timing must not choose it. Each thread counts its
    // own winners, and puts them after those of the threads before it.
    int count = 0;
    for (int i = thread(); i < n; i += SELECT_THREADS) count += rank_of(own[i], i) >= bar ? 1 : 0;
    int place = total_before(s, count);
    for (int i = thread(); i < n; i += SELECT_THREADS) {
        if (rank_of(own[i], i) < bar) continue;
        list[place] = i;
        place++;
    }
}

static void gpu_choose_positions(Backend *b, int *positions, Rows q, Rows k, const Latent *w) {
    Gpu *g = (Gpu *)b;
    if (!require_plan(g, plan_of(w))) return;
    const Indexer *indexer = &w->indexer;
    LatentArgs args = latent_args(g, w);
    launch(g, store_index_key, dim3(q.count, CEIL_DIV(indexer->heads + 1, BLOCK / 32)), BLOCK, 0, q, k, args);

    Rows scores = g->index_scores;
    for (int first = 0; first < q.count; first += scores.count) {
        int n_tokens = MIN(scores.count, q.count - first);
        dim3 grid(n_tokens, CEIL_DIV(4 * g->sms, n_tokens));  // at least four blocks for each SM
        launch(g, score_positions, grid, BLOCK, thin_bytes(indexer->heads, indexer->head_size), scores, q, k,
               first, args);
        launch(g, select_positions, n_tokens, SELECT_THREADS, sizeof(Selection), positions, scores, first,
               indexer->top_k, g->sent);
    }
}

// ---- 14. Summaries ----------------------------------------------------------
/* A row of logits is up to a megabyte, and the sampler seldom needs more than its best 64 and the softmax's
 * sum, at the temperature 1 and at its own. So only those cross to the host.
 *
 * Each block finds the best of one slice of 4,096 logits, and the last block to finish finds the best of
 * those. The logits are still in the card's cache, so the bound is latency, and there is no sorting network:
 * an entry's place is just the number of entries above it. */

constexpr int SLICE = 16 * BLOCK;
constexpr int MOST_SLICES = 256;

struct SliceSummary {
    Rank best[N_BEST];
    float largest;
    float total, tempered;  // sum exp(logit - largest), and sum exp((logit - largest) / temperature)
};

struct Ranking {                                               // a block's shared memory
    Rank best[N_BEST];                                         // the result, in order
    Rank tops[BLOCK];                                          // each thread's best entry
    Rank bar;                                                  // no entry below this can be among the best
    Rank contenders[N_BEST * (MOST_SLICES * N_BEST / BLOCK)];  // the rest: at most all those of 64 threads
    int n_contenders;
    float by_warp[2][32];  // for block_sum, of both totals
};

// Leaves the best of rank_at(0) to rank_at(n - 1) in r.best.
template <class RankAt>
DEVICE void find_best(Ranking &r, int n, RankAt rank_at) {
    // Each thread finds the top of its own entries.
    Rank top = 0;
    for (int i = thread(); i < n; i += BLOCK) top = max(top, rank_at(i));
    r.tops[thread()] = top;
    if (thread() < N_BEST) r.best[thread()] = 0;
    if (thread() == 0) {
        r.bar = 1;
        r.n_contenders = 0;
    }
    __syncthreads();

    // The 64th best of those tops is a bar that all winners reach, and few others: only 64 threads have any.
    if (top && count_above(r.tops, BLOCK, top) == N_BEST - 1) r.bar = top;
    __syncthreads();

    // Gather the entries that reach it, in any order.
    for (int i = thread(); i < n && top >= r.bar; i += BLOCK) {
        Rank rank = rank_at(i);
        if (rank < r.bar) continue;
        int next = atomicAdd(&r.n_contenders, 1);
        r.contenders[next] = rank;
    }
    __syncthreads();

    // Put each in its place.
    for (int i = thread(); i < r.n_contenders; i += BLOCK) {
        int place = count_above(r.contenders, r.n_contenders, r.contenders[i]);
        if (place < N_BEST) r.best[place] = r.contenders[i];
    }
    __syncthreads();
}

// One block for each slice of each row.
static __global__ void __launch_bounds__(BLOCK)
    summarize(Summary *summaries, Rows logits, const float *temperatures, Scratch scratch) {
    begin_kernel();
    Ranking &r = *(Ranking *)shared_memory();
    int n_slices = (int)gridDim.y;
    int first = (int)blockIdx.y * SLICE;
    int n = min(logits.width - first, SLICE);
    const float *row = row_of<float>(logits, (int)blockIdx.x);
    float temperature = temperatures[blockIdx.x];
    SliceSummary *slices = (SliceSummary *)scratch.parts + (size_t)blockIdx.x * n_slices;
    SliceSummary &own = slices[blockIdx.y];
    auto largest_found = [&] { return fmaxf(row[id_of(r.best[0])], -3e38f); };  // finite, to subtract it

    // Find this slice's best, and its part of the softmax's sums.
    find_best(r, n, [&](int i) { return rank_of(row[first + i], first + i); });
    float largest = largest_found();
    float total = 0;
    float tempered = 0;
    for (int i = thread(); i < n; i += BLOCK) {
        float below = row[first + i] - largest;
        total += expf(below);
        tempered += expf(below / temperature);
    }
    total = block_sum(total, r.by_warp[0]);
    tempered = block_sum(tempered, r.by_warp[1]);

    // Hand them in. Only the last block of the row goes on.
    if (thread() < N_BEST) own.best[thread()] = r.best[thread()];
    if (thread() == 0) {
        own.largest = largest;
        own.total = total;
        own.tempered = tempered;
    }
    if (!last_to_arrive(scratch.arrivals + blockIdx.x, n_slices)) return;

    // Find the best of all slices' best. Their totals merge as in the online softmax.
    find_best(r, n_slices * N_BEST, [&](int i) { return slices[i % n_slices].best[i / n_slices]; });
    largest = largest_found();
    total = 0;
    tempered = 0;
    for (int i = thread(); i < n_slices; i += BLOCK) {
        float below = slices[i].largest - largest;
        total += slices[i].total * expf(below);
        tempered += slices[i].tempered * expf(below / temperature);
    }
    total = block_sum(total, r.by_warp[0]);
    tempered = block_sum(tempered, r.by_warp[1]);

    // Thread i writes candidate i.
    if (thread() >= N_BEST) return;
    int id = id_of(r.best[thread()]);
    summaries[blockIdx.x].best[thread()] = {.id = id, .value = id < 0 ? -INFINITY : row[id]};
    if (thread() == 0) {
        summaries[blockIdx.x].log_sum = largest + logf(total);
        summaries[blockIdx.x].total_weight = tempered;
    }
}

static void gpu_summarize(Backend *b, Rows logits) {
    Gpu *g = (Gpu *)b;
    dim3 grid(logits.count, CEIL_DIV(logits.width, SLICE));
    launch(g, summarize, grid, BLOCK, sizeof(Ranking), g->summaries, logits, g->sent.temperatures,
           g->scratch);
}

// ---- 15. Steps --------------------------------------------------------------
/* A step is several hundred kernels, and launching them one by one can take longer than running them. A CUDA
 * graph records the launches once and replays them all. It also freezes their arguments. So whatever changes
 * from step to step travels in one buffer, at places fixed by the counts of tokens, spans and outputs:
 *
 *     | spans | tokens | saves | outputs | temperatures | sources | rotations | tasks | page tables | */

// The most bytes that the buffer can need. Each array is padded to a multiple of 16.
static size_t batch_room(const Gpu *g) {
    size_t T = g->limits.max_tokens;
    size_t spans = g->limits.max_spans;
    size_t pages = CEIL_DIV(g->limits.max_context, PAGE_TOKENS);
    size_t tasks = 0;
    for (const FlashPlan &plan : g->plans) tasks += most_tasks(g, plan, (int)T, (int)spans);

    size_t per_token = sizeof(Token) + 2 * sizeof(int) + g->rotated * sizeof(float);
    size_t per_span = sizeof(Span) + pages * sizeof(int) + 16;
    size_t outputs = g->limits.max_outputs * (sizeof(int) + sizeof(float));
    return T * per_token + spans * per_span + outputs + tasks * sizeof(FlashTask) + 8 * 16;
}

// Appends to the host's copy of the buffer, and says where the items will be on the card.
template <class Element>
static const Element *append(Gpu *g, const Element *items, size_t count) {
    size_t at = g->batch_bytes;
    if (items) memcpy(g->host_batch + at, items, count * sizeof(Element));
    g->batch_bytes += CEIL_DIV(count * sizeof(Element), 16) * 16;
    return (const Element *)(g->device_batch + at);
}

static std::vector<int> list_saves(const Batch *batch) {  // see GpuBatch.next_save
    std::vector<int> next(batch->n_tokens + 1, batch->n_tokens);
    for (int t = batch->n_tokens - 1; t >= 0; t--)
        next[t] = batch->tokens[t].save == NO_SLOT ? next[t + 1] : t;
    return next;
}

static void send_batch(Gpu *g, const Batch *batch) {
    g->batch = batch;
    g->batch_bytes = 0;
    g->gated = NULL;
    std::vector<float> ones(batch->n_outputs, 1.0f);
    const float *temperatures = batch->temperatures ? batch->temperatures : ones.data();

    // First come the arrays whose sizes follow from the three counts.
    g->sent.spans = append(g, batch->spans, batch->n_spans);
    g->sent.tokens = append(g, batch->tokens, batch->n_tokens);
    g->sent.next_save = append(g, list_saves(batch).data(), batch->n_tokens + 1);
    g->sent.outputs = append(g, batch->outputs, batch->n_outputs);
    g->sent.temperatures = append(g, temperatures, batch->n_outputs);
    g->sent.sources = append(g, batch->sources, batch->n_tokens);
    g->sent.rotations = append(g, batch->rotations, (size_t)batch->n_tokens * g->rotated);
    for (FlashPlan &plan : g->plans) {
        std::vector<FlashTask> tasks = plan_tasks(g, plan, batch);
        plan.tasks = append(g, tasks.data(), tasks.size());
    }

    // The page tables vary in length, so they come last, and the buffer's spans are pointed at them.
    Span *spans = (Span *)g->host_batch;
    for (int s = 0; s < batch->n_spans; s++) {
        int last_position = batch->tokens[spans[s].first + spans[s].count - 1].position;
        spans[s].pages = append(g, spans[s].pages, last_position / PAGE_TOKENS + 1);
    }

    // This copy is only queued. The host leaves its buffer alone until the step has ended.
    CUDA(g,
         cudaMemcpyAsync(g->device_batch, g->host_batch, g->batch_bytes, cudaMemcpyHostToDevice, g->stream));
}

static bool record_graph(Gpu *g, Graph *graph, void *context) {
    g->recordings++;

    // While a stream is being captured, the pass's launches are noted and not run.
    if (!CUDA(g, cudaStreamBeginCapture(g->stream, cudaStreamCaptureModeThreadLocal))) return false;
    graph->pass(context);
    cudaGraph_t recording;
    if (!CUDA(g, cudaStreamEndCapture(g->stream, &recording))) return false;

    // Turn the recording into a form that can be launched.
    bool made = !has_fault(g) && found_room(g, cudaGraphInstantiateWithFlags(&graph->ready, recording, 0),
                                            "cudaGraphInstantiate");
    CUDA(g, cudaGraphDestroy(recording));
    return made;
}

// Nothing has run while a graph was recorded, so a failure there is forgiven, and the backend does without
// graphs. If the fault lay in the pass or in the card, the plain launches will meet it again.
static void give_up_graphs(Gpu *g) {
    fprintf(stderr, "ponder: going on without CUDA graphs (%s)\n", g->fault.message);
    cudaGetLastError();
    g->fault = {};
    g->use_graphs = false;
}

static bool same_launches(const Graph &a, const Graph &b) {
    return a.pass == b.pass && a.n_tokens == b.n_tokens && a.n_spans == b.n_spans &&
           a.n_outputs == b.n_outputs;
}

constexpr int MOST_GRAPHS = 128;

// The CUDA graph for a step, or NULL if its kernels are to be launched one by one.
static cudaGraphExec_t graph_for(Gpu *g, const Batch *batch, void (*pass)(void *), void *context) {
    enum { LONGEST_DRAFT = 15 };
    if (!g->use_graphs || has_fault(g)) return NULL;

    // Only steps that decode get one. A prompt's size seldom comes again, and its kernels are long anyway.
    for (int s = 0; s < batch->n_spans; s++)
        if (batch->spans[s].count > LONGEST_DRAFT + 1) return NULL;

    // Take it out of the list if it is there, and otherwise record it.
    Graph graph = {
        .pass = pass,
        .n_tokens = batch->n_tokens,
        .n_spans = batch->n_spans,
        .n_outputs = batch->n_outputs,
        .ready = NULL,
    };
    auto known = g->graphs.begin();
    while (known != g->graphs.end() && !same_launches(*known, graph)) ++known;
    if (known != g->graphs.end()) {
        graph = *known;
        g->graphs.erase(known);
    } else if (!record_graph(g, &graph, context)) {
        if (has_fault(g)) give_up_graphs(g);
        return NULL;
    }

    // Put it at the end. A full list drops its first, the least recently used (LRU).
    if (g->graphs.size() == MOST_GRAPHS) {
        CUDA(g, cudaGraphExecDestroy(g->graphs[0].ready));
        g->graphs.erase(g->graphs.begin());
    }
    g->graphs.push_back(graph);
    return graph.ready;
}

static bool within_limits(const Limits *limits, const Batch *batch) {
    if (batch->n_tokens > limits->max_tokens) return false;
    if (batch->n_spans > limits->max_spans) return false;
    if (batch->n_outputs > limits->max_outputs) return false;
    for (int t = 0; t < batch->n_tokens; t++)
        if (batch->tokens[t].position >= limits->max_context) return false;
    return true;
}

static bool gpu_run(Backend *b, Summary *out, const Batch *batch, void (*pass)(void *), void *context,
                    Error *error) {
    Gpu *g = select_card(b);
    if (!within_limits(&g->limits, batch))
        return fail(error, "the step is larger than the GPU was opened for");

    // One copy in.
    send_batch(g, batch);

    // One graph, or else the pass's own launches.
    cudaGraphExec_t graph = graph_for(g, batch, pass, context);
    if (graph) {
        CUDA(g, cudaGraphLaunch(graph, g->stream));
    } else {
        pass(context);
    }

    // One copy out. So far the work has only been queued, and this waits for it.
    size_t bytes = out ? batch->n_outputs * sizeof(Summary) : 0;
    bool arrived = gpu_read(g, g->host_summaries, g->summaries, bytes);
    if (arrived && bytes > 0) memcpy(out, g->host_summaries, bytes);
    if (has_fault(g)) return fail(error, "the GPU failed in %s", g->fault.message);
    return true;
}

// ---- 16. Opening ------------------------------------------------------------

// Refuses a size that the kernels cannot take, by its name in config.json.
static bool kernels_suit(const Workload *work, const Layer *w, Error *error) {
    constexpr int WIDEST_NORM = 4 * NORM_LOADS * NORM_THREADS;

    // Only Gemma 4's heads differ from layer to layer, and it has another name for those without a window.
    bool is_global = false;
    for (int i = 0; i < work->n_layers && !w->attention.window; i++) {
        const Attention *other = &work->layers[i].attention;
        if (other->window && other->head_size != w->attention.head_size) is_global = true;
    }

    const struct {
        const char *name;
        int size, multiple, most;
    } rules[] = {
        {"hidden_size", work->hidden_size, 16, WIDEST_NORM},
        {"intermediate_size", w->mlp.intermediate_size, 16, 1 << 20},
        {"vocab_size", work->vocab_size, 1, MOST_SLICES * SLICE},
        {is_global ? "global_head_dim" : "head_dim", w->attention.head_size, 16, WIDE_HEAD},
        {"num_experts_per_tok", w->experts.router.top_k, 1, 31},
        {"moe_intermediate_size", w->experts.intermediate_size, 16, 1 << 20},
        {"shared_expert_intermediate_size", w->experts.shared_size, 16, 1 << 20},
        {"linear_key_head_dim", w->delta_net.key_size, 4, DELTA_SIZE},
        {"linear_value_head_dim", w->delta_net.value_size, 16, DELTA_SIZE},
        {"hidden_size_per_layer_input", w->input.size, 16, WIDEST_NORM},
        {"q_lora_rank", w->latent.q_rank, 16, WIDEST_NORM},
        {"kv_lora_rank", w->latent.rank, 16, WIDE_HEAD},
        {"qk_nope_head_dim", w->latent.plain_size, 16, WIDE_HEAD},
        {"qk_rope_head_dim", w->latent.rotated, 8, MOST_ROTATED},
        {"v_head_dim", w->latent.value_size, 16, WIDE_HEAD},
        {"index_head_dim", w->latent.indexer.head_size, 16, NARROW_HEAD},
        {"index_n_heads", w->latent.indexer.heads, 1, MOST_INDEX_HEADS},
    };

    for (auto rule : rules) {
        if (rule.size > rule.most)
            return fail(error, "%s is %d, and the GPU's kernels take at most %d", rule.name, rule.size,
                        rule.most);
        if (rule.size % rule.multiple)
            return fail(error, "%s is %d, and the GPU's kernels need a multiple of %d", rule.name, rule.size,
                        rule.multiple);
    }
    return true;
}

// Checks each layer's shape, and notes the plans and RoPE tables that a step must bring for it.
static bool admit_layers(Gpu *g, const Workload *work, Error *error) {
    for (int i = 0; i < work->n_layers; i++) {
        if (!kernels_suit(work, &work->layers[i], error)) return false;

        const Attention *w = &work->layers[i].attention;
        const Latent *latent = &work->layers[i].latent;
        FlashPlan plan = latent->heads ? plan_of(latent) : plan_of(w);
        if (plan.heads && !find_plan(g, plan)) g->plans.push_back(plan);
        g->rotated = MAX(g->rotated, w->rope_offset + w->rotated);
        g->rotated = MAX(g->rotated, latent->rope_offset + latent->rotated);
    }
    return true;
}

// PONDER_CUDA_OFF=graphs,overlap,slabs turns those off, to find a fault. None of them changes a result.
static bool switched_on(const char *feature) {
    const char *off = getenv("PONDER_CUDA_OFF");
    return !off || !strstr(off, feature);
}

// Whether mma_fp8 is one instruction on this architecture. Others lack it, or make it from mmas in f16.
static bool has_fp8_mma(int sm) { return (sm == 89 || sm >= 120) && CUDART_VERSION >= 12040; }

static bool find_card(Gpu *g, const Workload *work, Error *error) {
    // There must be a driver, and a card.
    int count;
    cudaError_t status = cudaGetDeviceCount(&count);
    if (status == cudaErrorInsufficientDriver)
        return fail(error, "there is no NVIDIA driver, or it is too old for CUDA %d", CUDART_VERSION / 1000);
    if (!succeeded(g, status, "cudaGetDeviceCount")) return report_fault(g, error);
    if (g->card < 0 || g->card >= count)
        return fail(error, "%d GPUs are needed, and this machine shows %d", g->card + 1, count);

    cudaDeviceProp card;
    int driver;
    if (!CUDA(g, cudaSetDevice(g->card))) return report_fault(g, error);
    if (!CUDA(g, cudaDriverGetVersion(&driver))) return report_fault(g, error);
    if (!CUDA(g, cudaGetDeviceProperties(&card, g->card))) return report_fault(g, error);
    snprintf(g->name, sizeof g->name, "%.100s", card.name);
    g->sms = card.multiProcessorCount;
    g->shared_per_sm = (int)card.sharedMemPerMultiprocessor;

    // The card must be new enough, and this build must have code for it. Any kernel will tell.
    if (card.major < 8)
        return fail(error, "%s is sm_%d%d, and the kernels need sm_80 or later", g->name, card.major,
                    card.minor);
    cudaFuncAttributes code;
    if (!CUDA(g, cudaFuncGetAttributes(&code, (const void *)embed)))
        return fail(error, "%s cannot run this build (%s). Try make CUDA_ARCH=%d%d", g->name,
                    g->fault.message, card.major, card.minor);

    // Code for an older card has no await_previous, and graphs could not record an overlap before CUDA 12.3.
    g->use_overlap = switched_on("overlap") && code.ptxVersion >= 90 && MIN(CUDART_VERSION, driver) >= 12030;
    g->use_graphs = switched_on("graphs") && !work->no_graphs;
    g->use_slabs = switched_on("slabs");

    // Code for sm_89 or sm_120 runs only on such a card, unless the build has their PTX too, as a test's may.
    g->fp8_prompts = work->fp8_prompts && has_fp8_mma(code.ptxVersion);

    if (!CUDA(g, cudaStreamCreateWithFlags(&g->stream, cudaStreamNonBlocking))) return report_fault(g, error);
    return true;
}

// Kernels take turns with the scratch memory, so it suits the neediest. Returns the number of counters.
static size_t plan_scratch(Gpu *g, const Workload *work) {
    // The summaries need a part for each slice of each row.
    size_t outputs = g->limits.max_outputs;
    size_t arrivals = outputs;
    g->scratch_bytes = outputs * CEIL_DIV(work->vocab_size, SLICE) * sizeof(SliceSummary);

    // Attention needs one for each block whose task was cut.
    for (int i = 0; i < work->n_layers; i++) {
        const Attention *w = &work->layers[i].attention;
        const Latent *latent = &work->layers[i].latent;
        FlashPlan plan = latent->heads ? plan_of(latent) : plan_of(w);
        size_t slots = plan.heads ? (size_t)most_parts(g, plan) * plan.kv_heads : 0;
        size_t part_bytes = plan.wide ? WIDE_PART * sizeof(float4) : flash_for(g, w).part_bytes;
        arrivals = MAX(arrivals, slots);
        g->scratch_bytes = MAX(g->scratch_bytes, slots * part_bytes);
    }

    // Split-K needs a tile of sums for each block that the card can run at once.
    for (Tile t : TILES) {
        size_t blocks = (size_t)g->sms * t.blocks_per_sm;
        arrivals = MAX(arrivals, blocks);
        g->scratch_bytes = MAX(g->scratch_bytes, blocks * t.rows * t.tokens * sizeof(float));
    }
    return arrivals;
}

static int widest_input(const Workload *work) {  // of any matmul but an expert's
    int cols = work->hidden_size;
    for (int i = 0; i < work->n_layers; i++) {
        const Layer *w = &work->layers[i];
        cols = MAX(cols, w->mlp.intermediate_size);
        cols = MAX(cols, w->attention.heads * w->attention.head_size);
        cols = MAX(cols, w->delta_net.value_heads * w->delta_net.value_size);
        cols = MAX(cols, w->latent.heads * w->latent.value_size);
        cols = MAX(cols, MAX(w->latent.q_rank, w->input.size));
    }
    return cols;
}

static bool make_workspace(Gpu *g, const Workload *work, Error *error) {
    // Once the card is full, `take` only counts, so that the error can say how much was needed in all.
    size_t needed = 0;
    bool full = false;
    auto take = [&](size_t bytes) {
        needed += bytes;
        void *memory = full ? NULL : gpu_allocate(g, bytes);
        if (!memory) full = true;
        return memory;
    };

    // What every model needs.
    size_t arrivals = plan_scratch(g, work);
    size_t summary_bytes = MAX(g->limits.max_outputs, 1) * sizeof(Summary);
    g->scratch.parts = (float4 *)take(g->scratch_bytes);
    g->scratch.arrivals = (unsigned *)take(arrivals * sizeof(unsigned));
    g->device_batch = (char *)take(batch_room(g));
    g->summaries = (Summary *)take(summary_bytes);

    // What prompts in FP8 need.
    if (g->fp8_prompts) {
        size_t T = g->limits.max_tokens;
        g->rounded_cols = widest_input(work);
        g->rounded.bytes = (uint32_t *)take(T * g->rounded_cols);
        g->rounded.scales = (float *)take(T * CEIL_DIV(g->rounded_cols, SCALE_COLS) * sizeof(float));
    }

    // What experts need, in the layer that needs the most.
    size_t choices = 0;  // T K
    size_t n_lists = 0;  // E + 1
    size_t I = 0;
    for (int i = 0; i < work->n_layers; i++) {
        const Experts *w = &work->layers[i].experts;
        choices = MAX(choices, (size_t)n_selected(&w->router) * g->limits.max_tokens);
        n_lists = MAX(n_lists, (size_t)w->router.n_experts + 1);
        I = MAX(I, (size_t)MAX(w->intermediate_size, w->shared_size));
    }
    if (choices > 0) {
        g->lists.room = g->limits.max_tokens;
        g->lists.members = (int *)take(n_lists * g->lists.room * sizeof(int));
        g->lists.counts = (int *)take(n_lists * sizeof(int));
        g->lists.n_groups = (int *)take(sizeof(int));
        g->lists.groups = (int2 *)take(choices * sizeof(int2));
        g->expert_intermediate = take(choices * I * sizeof(__half));
        g->expert_out = take(choices * work->hidden_size * sizeof(float));
    }

    // What layers with an input of their own need, whose matmuls read F32; and what an indexer needs.
    bool has_indexer = false;
    for (const Layer *w = work->layers; w < work->layers + work->n_layers; w++) {
        if (w->input.size) g->narrowed_cols = MAX(work->hidden_size, w->input.size);
        if (w->latent.indexer.top_k) has_indexer = true;
    }
    if (g->narrowed_cols) {
        size_t T = g->limits.max_tokens;
        g->narrowed.halves = (__half *)take(T * g->narrowed_cols * sizeof(__half));
        g->narrowed.units = (float *)take(T * sizeof(float));
    }
    if (has_indexer) {
        int tokens = MIN(g->limits.max_tokens, g->sms);
        int positions = g->limits.max_context;
        void *scores = take((size_t)tokens * positions * sizeof(float));
        g->index_scores = {.data = scores, .type = F32, .count = tokens, .width = positions};
    }

    if (has_fault(g)) return report_fault(g, error);
    if (full)
        return fail(error, "%s has no room for a workspace of %.1f MiB. Lower --max-num-batched-tokens",
                    g->name, (double)needed / (1 << 20));

    // The host's ends of a step's two copies are pinned memory, which the card can reach by itself.
    if (!CUDA(g, cudaMallocHost((void **)&g->host_batch, batch_room(g)))) return report_fault(g, error);
    if (!CUDA(g, cudaMallocHost((void **)&g->host_summaries, summary_bytes))) return report_fault(g, error);
    return true;
}

static void gpu_close(Backend *b) {
    Gpu *g = (Gpu *)b;
    bool had_fault = has_fault(g);

    // `make gpu-check` asks how often a real server had to record a graph.
    if (getenv("PONDER_CUDA_LOG") && g->recordings)
        fprintf(stderr, "ponder: %ld graphs were recorded\n", (long)g->recordings);

    // Without a stream it never got as far as allocating.
    if (g->stream) {
        select_card(g);
        CUDA(g, cudaStreamSynchronize(g->stream));
        for (Graph graph : g->graphs) CUDA(g, cudaGraphExecDestroy(graph.ready));
        for (void *memory : g->owned) CUDA(g, cudaFree(memory));
        CUDA(g, cudaFreeHost(g->host_batch));
        CUDA(g, cudaFreeHost(g->host_summaries));
        CUDA(g, cudaStreamDestroy(g->stream));
    }

    // No later step will report a new fault.
    if (has_fault(g) && !had_fault) fprintf(stderr, "ponder: closing the GPU: %s\n", g->fault.message);
    delete g;
}

static bool set_up(Gpu *g, const Workload *work, Error *error) {
    try {
        g->graphs.reserve(MOST_GRAPHS);
        if (!find_card(g, work, error)) return false;
        if (!admit_layers(g, work, error)) return false;
        return make_workspace(g, work, error);
    } catch (const std::bad_alloc &) {
        return fail(error, "out of memory");
    }
}

// When the host has no memory, C++'s containers throw. The callers are C, and expect what `allocate` does.
template <auto CALL, class Result, class... Arguments>
static Result called_from_c(Arguments... arguments) {
    Result result = {};
    bool has_thrown = false;
    try {
        result = CALL(arguments...);
    } catch (const std::bad_alloc &) {
        has_thrown = true;  // to jump out of a handler would leak its exception
    }
    if (has_thrown) out_of_memory();
    return result;
}

Backend *cuda_open(const Workload *workload, Error *error) {
    Gpu *g = new (std::nothrow) Gpu();
    if (!g) out_of_memory();
    g->limits = workload->limits;
    g->card = workload->card;
    g->input_type = F16;
    g->is_gpu = true;

    g->close = gpu_close;
    g->memory = gpu_memory;
    g->allocate = called_from_c<gpu_allocate>;
    g->write = gpu_write;
    g->read = gpu_read;
    g->load = called_from_c<gpu_load>;
    g->run = called_from_c<gpu_run>;

    g->embed = gpu_embed;
    g->norm = gpu_norm;
    g->matmul = gpu_matmul<STORE>;
    g->matmul_add = gpu_matmul<ADD>;
    g->rotate_and_store = gpu_rotate_and_store;
    g->attend = gpu_attend;
    g->matmul_gated = gpu_matmul_gated;
    g->summarize = gpu_summarize;

    g->add_norm = gpu_add_norm;
    g->scale = gpu_scale;
    g->clear = gpu_clear;
    g->gate = gpu_gate;
    g->route = gpu_route;
    g->experts = gpu_experts;
    g->convolve = gpu_convolve;
    g->delta_rule = gpu_delta_rule;
    g->matmul_heads = gpu_matmul_heads;
    g->store_latent = gpu_store_latent;
    g->choose_positions = gpu_choose_positions;
    g->attend_latent = gpu_attend_latent;

    if (set_up(g, workload, error)) return g;
    gpu_close(g);
    return NULL;
}
