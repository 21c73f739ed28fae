/* test_inside.cu: what a Backend's user cannot see: the instructions, the banks, the graphs, and whether the
 * emulator catches faults. It includes cuda.cu, and so also supplies cuda_open to test_operations.c. */
#include <sys/wait.h>
#include <unistd.h>

#include <thread>

#include "cuda.cu"
#include "tests/test.h"

static Workload small_workload() {
    static Layer layer;
    layer.attention.heads = layer.attention.kv_heads = 1;
    layer.attention.head_size = 64;
    Workload work = {};
    work.limits = {256, 256, 1, 256};
    work.vocab_size = 64;
    work.n_layers = 1;
    work.layers = &layer;
    return work;
}

static Gpu *open_gpu(Workload work = small_workload()) {
    Error error;
    Backend *b = cuda_open(&work, &error);
    if (!b) {
        printf("  %s\n", error.message);
        exit(1);
    }
    return (Gpu *)b;
}

// Runs one block, and returns the numbers that it wrote.
static std::vector<float> run_block(void (*kernel)(float *), int threads, size_t count) {
    Gpu *g = open_gpu();
    std::vector<float> out(count);
    g->use_slabs = false;
    float *memory = (float *)g->allocate(g, count * sizeof(float));
    launch(g, kernel, 1, threads, 4096, memory);
    CHECK(g->read(g, out.data(), memory, count * sizeof(float)), "%s", g->fault.message);
    g->close(g);
    return out;
}

// ---- Instructions: the emulator and a card must both agree with the layouts in NVIDIA's PTX manual ----

#define A_CELL(row, k) (((row)*7 + (k) * (k)*3) % 23 - 11)
#define B_CELL(k, column) (((k)*5 + (column) * (column)*11) % 19 - 9)

static __global__ void one_mma(float *d) {
    begin_kernel();
    int g = lane() / 4;
    int k = lane() % 4 * 2;
    auto a = [](int row, int first) { return pack(A_CELL(row, first), A_CELL(row, first + 1)); };
    auto b = [](int first, int column) { return pack(B_CELL(first, column), B_CELL(first + 1, column)); };
    float4 c = make_float4(1000, 1000, 1000, 1000);
    mma(c, make_uint4(a(g, k), a(g + 8, k), a(g, k + 8), a(g + 8, k + 8)), b(k, g), b(k + 8, g));

    d[g * 8 + k] = c.x;
    d[g * 8 + k + 1] = c.y;
    d[(g + 8) * 8 + k] = c.z;
    d[(g + 8) * 8 + k + 1] = c.w;
}

TEST(mma_has_the_documented_layout) {
    std::vector<float> d = run_block(one_mma, 32, 128);
    for (int i = 0; i < 128; i++) {
        int want = 1000;
        for (int k = 0; k < 16; k++) want += A_CELL(i / 8, k) * B_CELL(k, i % 8);
        CHECK(d[i] == (float)want, "[%d][%d] is %g, not %d", i / 8, i % 8, d[i], want);
    }
}

// The same cells, 32 deep. They are exact in FP8, and their sums in 13 bits.
static __global__ void one_fp8_mma(float *d) {
    begin_kernel();
    int g = lane() / 4;
    int k = lane() % 4 * 4;
    auto a = [](int row, int i) {
        return pack_fp8(A_CELL(row, i), A_CELL(row, i + 1)) | pack_fp8(A_CELL(row, i + 2), A_CELL(row, i + 3))
                                                                  << 16;
    };
    auto b = [](int i, int column) {
        return pack_fp8(B_CELL(i, column), B_CELL(i + 1, column)) |
               pack_fp8(B_CELL(i + 2, column), B_CELL(i + 3, column)) << 16;
    };
    float4 c = make_float4(1000, 1000, 1000, 1000);
    mma_fp8(c, make_uint4(a(g, k), a(g + 8, k), a(g, k + 16), a(g + 8, k + 16)), b(k, g), b(k + 16, g));

    ((float2 *)d)[lane()] = make_float2(c.x, c.y);
    ((float2 *)d)[32 + lane()] = make_float2(c.z, c.w);
}

// Opens the card, or the emulator's of this architecture unless the environment has chosen one.
static bool gives_fp8_prompts(const char *sm, bool asked) {
    bool choose = !getenv("PONDER_EMULATOR_SM");
    if (choose) setenv("PONDER_EMULATOR_SM", sm, 1);
    Workload work = small_workload();
    work.fp8_prompts = asked;
    Gpu *g = open_gpu(work);
    bool given = g->fp8_prompts;
    g->close(g);
    if (choose) unsetenv("PONDER_EMULATOR_SM");
    return given;
}

TEST(the_mma_of_prompts_in_fp8_has_the_documented_layout) {
    if (!gives_fp8_prompts("89", true)) return test_skip("this card or this build has no mma for FP8");
    std::vector<float> d = run_block(one_fp8_mma, 32, 128);
    for (int i = 0; i < 128; i++) {
        int want = 1000;
        for (int k = 0; k < 32; k++) want += A_CELL(i / 8, k) * B_CELL(k, i % 8);
        CHECK(d[i] == (float)want, "[%d][%d] is %g, not %d", i / 8, i % 8, d[i], want);
    }
}

static __global__ void through_fp8(float *out) {  // as the values of an FP8 cache go
    begin_kernel();
    uint2 halves = widen(pack_fp8(lane(), -1000) | pack_fp8(0x1p-9f, 0.3f) << 16);
    ((float2 *)out)[2 * lane()] = unpack(multiply_pairs(halves.x, pack(3 * FP8_UNIT, 5 * FP8_UNIT)));
    ((float2 *)out)[2 * lane() + 1] = unpack(multiply_pairs(halves.y, pack(7 * FP8_UNIT, 9 * FP8_UNIT)));
}

TEST(fp8_is_rounded_to_even_clamped_widened_and_scaled) {
    std::vector<float> out = run_block(through_fp8, 32, 128);
    for (int i = 0; i < 128; i++) {
        int l = i / 4;
        float want[] = {3 * from_fp8(to_fp8((float)l)), 5 * -448, 7 * 0x1p-9f, 9 * 0.3125f};
        CHECK(out[i] == want[i % 4], "value %d of lane %d is %g, not %g", i % 4, l, out[i], want[i % 4]);
    }
}

static __global__ void both_loads(float *out) {  // cell [r][c] of matrix m holds 64 m + 8 r + c
    begin_kernel();
    for (int i = lane(); i < 256; i += 32) ((uint16_t *)shared_memory())[i] = (uint16_t)i;
    __syncthreads();
    uint4 plain = load_matrices((uint4 *)shared_memory() + lane());
    uint4 turned = load_transposed((uint4 *)shared_memory() + lane());
    uint32_t words[] = {plain.x, plain.y, plain.z, plain.w, turned.x, turned.y, turned.z, turned.w};
    UNROLLED for (int i = 0; i < 16; i++) out[16 * lane() + i] =
        (float)(words[i / 2] >> 16 * (i % 2) & 0xffff);
}

TEST(ldmatrix_has_the_documented_layout) {
    std::vector<float> out = run_block(both_loads, 32, 512);
    for (int i = 0; i < 512; i++) {
        int l = i / 16;
        int m = i / 2 % 4;
        int g = l / 4;
        int k = l % 4 * 2 + i % 2;
        int want = 64 * m + (i % 16 < 8 ? 8 * g + k : 8 * k + g);
        CHECK(out[i] == (float)want, "half %d of lane %d is %g, not %d", i % 16, l, out[i], want);
    }
}

// Where each chunk of eight rows lies.
template <int CHUNKS>
static __global__ void find_places(float *out) {
    begin_kernel();
    uint4 *tile = (uint4 *)shared_memory();
    for (int i = lane(); i < 8 * CHUNKS; i += 32) {
        uint4 *chunk = chunk_at<CHUNKS>(tile, i / CHUNKS, i % CHUNKS);
        out[i] = (float)(chunk - tile);
    }
}

template <int CHUNKS>
static void check_banks() {
    std::vector<float> places = run_block(find_places<CHUNKS>, 32, (size_t)8 * CHUNKS);
    auto bank = [&](int row, int chunk) { return 1 << (int)places[row * CHUNKS + chunk] % 8; };
    for (int chunk = 0; chunk < CHUNKS; chunk++) {
        int column = 0, pairs[2] = {};
        for (int row = 0; row < 8; row++) {
            column |= bank(row, chunk);
            pairs[row / 4] |= bank(row, chunk) | bank(row, chunk ^ 1);
        }
        CHECK(column == 255, "rows of %d: chunk %d of eight rows shares banks", CHUNKS, chunk);
        if (CHUNKS > 4)
            CHECK((pairs[0] & pairs[1]) == 255, "rows of %d: pair %d of four rows shares banks", CHUNKS,
                  chunk);
    }
}

TEST(tiles_have_no_bank_conflicts) {
    check_banks<4>();
    check_banks<8>();
    check_banks<16>();
    check_banks<32>();
}

#ifdef EMULATED

// ---- Graphs ----

static void three_kernels(void *context) {
    Gpu *g = (Gpu *)context;
    for (int i = 0; i < 3; i++) launch(g, both_loads, 1, 32, 4096, (float *)g->scratch.parts);
}

static emulator::Counts step(Gpu *g, int n_tokens, int n_spans = 1, int n_outputs = 1,
                             void (*pass)(void *) = three_kernels) {
    std::vector<Token> tokens(n_tokens);
    std::vector<Span> spans(n_spans);
    int page = 0;
    for (int s = 0; s < n_spans; s++) spans[s] = {s, s + 1 < n_spans ? 1 : n_tokens - s, &page, NO_SLOT};
    for (int t = 0; t < n_tokens; t++) tokens[t] = {0, max(t + 1 - n_spans, 0), min(t, n_spans - 1), NO_SLOT};
    Batch batch = {n_tokens, n_spans, n_outputs, tokens.data(), spans.data(), &page, NULL, NULL, NULL, NULL};
    Summary summary;
    Error error;
    emulator::counts = {0, 0, 0, 0, 0, emulator::counts.allocations};
    CHECK(g->run(g, &summary, &batch, pass, g, &error), "%s", error.message);
    return emulator::counts;
}

TEST(a_decode_step_is_one_copy_in_one_graph_and_one_copy_out) {
    long allocations = emulator::counts.allocations;
    Gpu *g = open_gpu();
    CHECK(step(g, 1).graphs == 1, "the first step recorded no graph");
    for (int n = 2; n < 140; n++) {
        CHECK(step(g, n, n).graphs == 1, "a step of %d tokens used another's graph", n);
        emulator::Counts c = step(g, 1);  // it stays in use, so it is never the one to be dropped
        CHECK(!c.kernels && c.replays == 1 && c.copies_in == 1 && c.copies_out == 1,
              "%ld launches, %ld graphs, %ld copies in, %ld out", c.kernels, c.replays, c.copies_in,
              c.copies_out);
    }
    CHECK(g->graphs.size() == 128 && step(g, 2, 2).graphs == 1, "old graphs are never dropped");
    CHECK(step(g, 2, 1).graphs && step(g, 3, 1).graphs && step(g, 1, 1, 0).graphs &&
              step(g, 1, 1, 1, [](void *) {}).graphs,
          "a graph's key lacks the spans, the tokens, the outputs or the pass");
    CHECK(!step(g, 20).replays, "a prompt was given a graph");
    g->close(g);
    CHECK(emulator::counts.allocations == allocations, "closing left %ld",
          emulator::counts.allocations - allocations);
}

TEST(a_failed_call_is_reported_by_name_in_every_later_step) {
    Gpu *g = open_gpu();
    char byte = 0;
    g->write(g, &byte, &byte, 1);  // not the card's memory
    Batch batch = {};
    Error error;
    for (int i = 0; i < 2; i++)
        CHECK(!g->run(g, NULL, &batch, three_kernels, g, &error) &&
                  strstr(error.message, "cudaMemcpyAsync: invalid"),
              "%s", error.message);
    g->close(g);
}

// The emulator's own containers come here too, so only a call's first few are ever refused.
static int news_before_refusal = -1;

void *operator new(size_t bytes) {
    bool is_refused = news_before_refusal == 0;
    if (news_before_refusal >= 0) news_before_refusal--;
    void *memory = is_refused ? NULL : malloc(bytes);
    if (!memory) throw std::bad_alloc();
    return memory;
}

void *operator new(size_t bytes, const std::nothrow_t &) noexcept { return malloc(bytes); }
void operator delete(void *memory) noexcept { free(memory); }
void operator delete(void *memory, size_t) noexcept { free(memory); }

extern "C" bool attempt_alone(void (*work)(void *), void *context, Error *error);  // its header is only for C

TEST(a_step_without_host_memory_is_cut_short_and_the_next_runs) {
    Gpu *g = open_gpu();
    for (int n = 0; n < 4; n++) {
        static int refused;
        refused = n;
        auto one_step = [](void *gpu) {
            static const int page = 0;
            Token token = {0, 0, 0, NO_SLOT};
            Span span = {0, 1, &page, NO_SLOT};
            Batch batch = {1, 1, 1, &token, &span, &page, NULL, NULL, NULL, NULL};
            Error error;
            news_before_refusal = refused;
            ((Gpu *)gpu)->run((Gpu *)gpu, NULL, &batch, three_kernels, gpu, &error);
        };

        Error error;
        CHECK(!attempt_alone(one_step, g, &error), "allocation %d failed unnoticed", n);
        CHECK(step(g, 1).replays == 1, "after allocation %d failed, no graph ran", n);
    }
    g->close(g);
}

// Runs `work` in a child, since the emulator may end the process, or stay broken.
template <class Work>
static bool holds_in_a_child(Work work) {
    pid_t child = fork();
    if (!child) {
        close(STDERR_FILENO);
        _exit(!work());
    }
    int status = 1;
    return waitpid(child, &status, 0) == child && status == 0;
}

TEST(graphs_can_be_turned_off_and_are_counted) {
    Workload work = small_workload();
    for (bool off : {false, true}) {
        work.no_graphs = off;
        Gpu *g = open_gpu(work);
        long replays = step(g, 1).replays + step(g, 2).replays + step(g, 1).replays;
        CHECK(replays == (off ? 0 : 3) && g->recordings == (off ? 0 : 2), "%ld replays of %ld recordings",
              replays, (long)g->recordings);
        g->close(g);
    }
}

TEST(a_failed_capture_gives_way_to_plain_launches) {
    setenv("PONDER_EMULATOR_FAULT", "capture", 1);
    Gpu *g = open_gpu();
    for (int i = 0; i < 2; i++) CHECK(step(g, 1).kernels == 3, "step %d did not launch its kernels", i);
    CHECK(g->recordings == 1, "it tried %ld times", (long)g->recordings);
    g->close(g);
    unsetenv("PONDER_EMULATOR_FAULT");
}

TEST(kernels_overlap_only_under_a_driver_that_can_record_it) {
    for (bool old : {true, false}) {
        if (old) setenv("PONDER_EMULATOR_FAULT", "old", 1);
        Gpu *g = open_gpu();
        CHECK(g->use_overlap == (!old && CUDART_VERSION >= 12030), "overlap is %d", g->use_overlap);
        g->close(g);
        unsetenv("PONDER_EMULATOR_FAULT");
    }
}

// ---- Plans ----

TEST(only_cards_that_gain_by_it_run_prompts_in_fp8) {
    if (getenv("PONDER_EMULATOR_SM")) return test_skip("the environment has chosen a card");
    for (const char *sm : {"80", "86", "90"}) CHECK(!gives_fp8_prompts(sm, true), "sm_%s does", sm);
    for (const char *sm : {"89", "120"}) {
        CHECK(gives_fp8_prompts(sm, true) == (CUDART_VERSION >= 12040), "sm_%s does not", sm);
        CHECK(!gives_fp8_prompts(sm, false), "sm_%s does, unasked", sm);
    }
}

TEST(two_blocks_of_attention_fit_in_100_kb) {
    Gpu g = {};
    g.shared_per_sm = 100 << 10;
    for (bool fp8 : {false, true})
        for (int D : {64, 128, 256}) {
            Attention w = {};
            w.head_size = D;
            w.fp8_cache = fp8;
            int blocks = g.shared_per_sm / (flash_for(&g, &w).shared_bytes + 1024);
            CHECK(blocks >= (D == 256 ? 1 : 2), "%d fit with heads of %d", blocks, D);
        }
}

TEST(a_sliding_layers_work_stops_growing_at_its_window) {
    Gpu g = {};
    g.sms = 132;
    for (bool wide : {false, true})
        for (int position : {1100, 200000}) {
            Token token = {.id = 0, .position = position, .span = 0, .save = NO_SLOT};
            Span span = {.first = 0, .count = 1, .pages = NULL, .state = NO_SLOT};
            Batch batch = {};
            batch.n_tokens = batch.n_spans = 1;
            batch.tokens = &token;
            batch.spans = &span;

            int pages = 0;
            FlashPlan plan = {
                .heads = 8, .kv_heads = 1, .window = 1024, .wide = wide, .top_k = 0, .tasks = NULL};
            for (const FlashTask &task : plan_tasks(&g, plan, &batch)) pages += pages_of(task);
            CHECK(pages == 1024 / PAGE_TOKENS + 1, "%d pages are read at position %d", pages, position);
        }
}

TEST(split_k_leaves_one_block_128_kb_to_add) {  // for a 4,096 x 4,096 matrix on an H100
    Gpu g = {};
    g.sms = 132;
    g.shared_per_sm = 228 << 10;
    for (int tokens = 1; tokens <= 64; tokens++) {
        Tile t = TILES[tile_for(tokens)];
        dim3 grid = plan_grid(&g, t, 1, 4096 / t.rows, 4096);
        CHECK(grid.y * grid.z >= 128 && grid.z * t.rows * t.tokens * 4 <= 128 << 10, "%u splits at %d tokens",
              grid.z, tokens);
    }
}

// ---- Several cards ----

static Gpu *open_card(int card) {
    Workload work = small_workload();
    work.card = card;
    return open_gpu(work);
}

TEST(two_cards_take_turns_on_any_thread) {
    setenv("PONDER_EMULATOR_MB", "64,48", 1);
    Gpu *cards[] = {open_card(0), open_card(1)};
    std::thread([&] {
        int *cells[2];
        for (int i : {1, 0}) cells[i] = (int *)cards[i]->allocate(cards[i], 8 << 20);
        for (int i : {1, 0}) cards[i]->write(cards[i], cells[i], &i, sizeof i);
        for (int i : {1, 0, 1, 0}) CHECK(step(cards[i], 1).replays == 1, "card %d did not run", i);
        for (int i : {1, 0}) {
            int cell = -1;
            CHECK(cards[i]->read(cards[i], &cell, cells[i], sizeof cell) && cell == i, "card %d has %d", i,
                  cell);
        }
    }).join();

    for (int i : {0, 1}) {
        size_t available, total;
        cards[i]->memory(cards[i], &available, &total);
        CHECK(total >> 20 == (i ? 48u : 64u) && total - available == 40 << 20, "card %d has %zu of %zu", i,
              available, total);
    }
    for (Gpu *g : cards) g->close(g);
    unsetenv("PONDER_EMULATOR_MB");
}

TEST(a_card_past_the_last_is_refused) {
    Workload work = small_workload();
    work.card = 2;
    Error error = {};
    CHECK(!cuda_open(&work, &error) && strstr(error.message, "3 GPUs are needed, and this machine shows 2"),
          "%s", error.message);
}

TEST(the_emulator_keeps_cards_apart) {
    enum Borrowed { NOTHING, COPY, ARGUMENT, STREAM, GRAPH };
    for (Borrowed borrowed : {NOTHING, COPY, ARGUMENT, STREAM, GRAPH}) {
        bool ran = holds_in_a_child([&] {
            Gpu *other = open_card(0);
            step(other, 1);
            Gpu *g = open_card(1);
            auto owner = [&](Borrowed thing) { return thing == borrowed ? other : g; };
            step(g, 1);
            float cell = 0;
            g->write(g, owner(COPY)->scratch.parts, &cell, sizeof cell);
            launch(g, both_loads, 1, 32, 4096, (float *)owner(ARGUMENT)->scratch.parts);
            CUDA(g, cudaStreamSynchronize(owner(STREAM)->stream));
            CUDA(g, cudaGraphLaunch(owner(GRAPH)->graphs[0].ready, g->stream));
            return g->read(g, &cell, g->scratch.parts, sizeof cell) && !has_fault(g);
        });
        CHECK(ran == (borrowed == NOTHING), "case %d", borrowed);
    }
}

// ---- Planted faults: each kernel is right with FAULT off, and must be caught with it on ----

template <bool FAULT>
static __global__ void missing_barrier(float *out) {
    begin_kernel();
    ((float *)shared_memory())[thread()] = 1;
    if (!FAULT) __syncthreads();
    out[thread()] = ((float *)shared_memory())[thread() ^ 32];
}

template <bool FAULT>
static __global__ void missing_wait_for_a_copy(float *out) {
    begin_kernel();
    out[thread()] = ((float *)shared_memory())[thread()] = 1;
    copy_float_async((float *)shared_memory() + thread(), out + thread());
    commit_copies();
    await_copies<FAULT>();
    out[thread()] = ((float *)shared_memory())[thread()];
    await_copies<0>();
}

template <bool FAULT>
static __global__ void lanes_that_leave(float *out) {
    begin_kernel();
    if (FAULT && lane() == 7) return;
    out[thread()] = lanes_max(1.0f);
}

template <bool FAULT>
static __global__ void read_past_the_end(float *out) {
    begin_kernel();
    out[thread()] = *(volatile float *)&out[thread() + FAULT] * 0 + 1;
}

template <bool FAULT>
static __global__ void read_past_shared_memory(float *out) {
    begin_kernel();
    (void)((volatile float *)shared_memory())[1023 + FAULT];
    out[thread()] = 1;
}

static __global__ void write_ones(float *out) {
    begin_kernel();
    out[thread()] = 1;
}

template <bool FAULT>
static __global__ void read_too_early(float *out) {  // it runs after write_ones
    float early = out[thread()];
    await_previous();
    out[thread()] = FAULT ? early : out[thread()];
}

static bool gives_ones(void (*kernel)(float *)) {
    return holds_in_a_child([&] {
        Gpu *g = open_gpu();
        g->use_slabs = false;
        float out[64], *memory = (float *)g->allocate(g, sizeof out);
        launch(g, write_ones, 1, 64, 0, memory);
        launch(g, kernel, 1, 64, 4096, memory);
        return g->read(g, out, memory, sizeof out) && std::count(out, out + 64, 1.0f) == 64;
    });
}

static void check_caught(const char *fault, void (*right)(float *), void (*wrong)(float *)) {
    CHECK(gives_ones(right) && !gives_ones(wrong), "%s: it went unseen", fault);
}

TEST(the_emulator_catches_planted_faults) {
    check_caught("missing barrier", missing_barrier<false>, missing_barrier<true>);
    check_caught("missing wait for a copy", missing_wait_for_a_copy<false>, missing_wait_for_a_copy<true>);
    check_caught("lanes that leave", lanes_that_leave<false>, lanes_that_leave<true>);
    check_caught("read too early", read_too_early<false>, read_too_early<true>);
    check_caught("read past the end", read_past_the_end<false>, read_past_the_end<true>);
    check_caught("read past shared memory", read_past_shared_memory<false>, read_past_shared_memory<true>);
}

#endif
