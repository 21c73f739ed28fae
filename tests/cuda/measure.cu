/* measure.cu: the timings of `make gpu-check`, on made-up weights of real shapes.
 *
 *   measure card                   what the card is, and how fast it can read its memory
 *   measure plan                   blocks and bytes in flight for an H100 and an L40S, worked out with no
 * card measure sweep                  each matrix shape in each tile and split; * marks the one that cuda.cu
 * chooses measure model FOLDER [flags]   the same bits in every mode, then whole steps, then time by
 * operation
 *
 * On the emulator every size shrinks and the times mean nothing. That run only shows that this program works.
 */
#include <algorithm>

#include "tests/cuda/rig.h"

#ifndef UNROLLED  // kit.cu has it already
#include "cuda.cu"
#endif

#ifndef EMULATED
#define EMULATED 0
#endif
#define SIZE(on_a_card, emulated) (EMULATED ? (emulated) : (on_a_card))

namespace measure {

// ---- The card ---------------------------------------------------------------

static Gpu *gpu;        // while no model is open
static double ceiling;  // bytes a second, in a plain read

static void open_bare_gpu() {
    Workload workload = {};
    workload.limits = {1, 1, 1, 1};
    workload.fp8_prompts = true;

    Error error;
    gpu = (Gpu *)cuda_open(&workload, &error);
    if (!gpu) give_up("%s", error.message);
}

static void forget_graphs(Gpu *g) {
    select_card(g);
    for (Graph graph : g->graphs) CUDA(g, cudaGraphExecDestroy(graph.ready));
    g->graphs.clear();
}

// The best of six runs, or of as few as two long ones. The first also records the graph.
template <class Work>
static double best_seconds(Work work) {
    double best = INFINITY;
    for (int run = 0; run < SIZE(6, 1) && (run < 2 || run * best < 0.2); run++) {
        double start = clock_seconds();
        work();
        best = fmin(best, clock_seconds() - start);
    }
    return best;
}

template <class Launches>
static double time_graph(Launches launches) {
    int page = 0;
    Token token = {0, 0, 0, NO_SLOT};
    Span span = {0, 1, &page, NO_SLOT};
    Batch batch = {1, 1, 0, &token, &span, NULL, NULL, NULL, NULL, NULL};
    auto pass = [](void *context) { (*(Launches *)context)(); };

    forget_graphs(gpu);
    return best_seconds([&] {
        Error error;
        if (!gpu->run(gpu, NULL, &batch, pass, &launches, &error)) give_up("%s", error.message);
    });
}

// Bits that are moderate numbers as FP8, as f16 and as f32. Zeros would draw less power, and flatter the
// card.
static __global__ void fill(uint32_t *words, size_t count) {
    begin_kernel();
    for (size_t i = (size_t)blockIdx.x * BLOCK + thread(); i < count; i += (size_t)gridDim.x * BLOCK)
        words[i] = ((uint32_t)i * 2654435761u & 0x8f8f8f8f) | 0x30303030;
}

static char *noise(size_t bytes) {
    void *memory = gpu->allocate(gpu, bytes);
    if (!memory) give_up("no room for %zu MB", bytes >> 20);
    launch(gpu, fill, 4 * gpu->sms, BLOCK, 0, (uint32_t *)memory, bytes / 4);
    return (char *)memory;
}

static __global__ void read_all(uint4 *chunks, size_t count) {
    begin_kernel();
    uint32_t all = 0;
#pragma unroll 8
    for (size_t i = (size_t)blockIdx.x * BLOCK + thread(); i < count; i += (size_t)gridDim.x * BLOCK)
        all |= chunks[i].x | chunks[i].y | chunks[i].z | chunks[i].w;
    if (all == 1) chunks->x = all;  // never, but the compiler cannot know
}

static void measure_ceiling() {
    size_t available, total;
    gpu->memory(gpu, &available, &total);
    size_t bytes = MIN((size_t)SIZE(4096, 1), available >> 22) << 20;
    uint4 *chunks = (uint4 *)noise(bytes);
    double seconds = time_graph([&] { launch(gpu, read_all, 16 * gpu->sms, BLOCK, 0, chunks, bytes / 16); });
    ceiling = (double)bytes / seconds;
}

static double percent_of_ceiling(double bytes, double seconds) { return 100 * bytes / seconds / ceiling; }

// gpu_check.sh reads these lines, to know which steps this machine can take.
static void describe_card() {
    open_bare_gpu();
    int cards = 0, driver = 0, kilohertz = 0, bits = 0;
    cudaDeviceProp card = {};
    CUDA(gpu, cudaGetDeviceCount(&cards));
    CUDA(gpu, cudaDriverGetVersion(&driver));
    CUDA(gpu, cudaGetDeviceProperties(&card, 0));
    CUDA(gpu, cudaDeviceGetAttribute(&kilohertz, cudaDevAttrMemoryClockRate, 0));
    CUDA(gpu, cudaDeviceGetAttribute(&bits, cudaDevAttrGlobalMemoryBusWidth, 0));
    size_t available, total;
    gpu->memory(gpu, &available, &total);

    printf(SUMMARY "%d x %s: sm_%d%d, %d SMs, %.1f GiB free, a driver for CUDA %d.%d\n", cards, gpu->name,
           card.major, card.minor, gpu->sms, (double)available / (1 << 30), driver / 1000,
           driver % 1000 / 10);
    printf(SUMMARY "overlap %s, FP8 prompts %s\n", gpu->use_overlap ? "on" : "off",
           gpu->fp8_prompts ? "possible" : "not on this card");

    measure_ceiling();
    printf(SUMMARY
           "a plain read: %.0f GB/s, of %.0f in the datasheet. The percentages below are of this read\n",
           ceiling / 1e9, 2e3 * kilohertz * bits / 8 / 1e9);
    gpu->close(gpu);
}

// ---- Matrices ---------------------------------------------------------------

struct Case {
    const char *name;
    int cols, rows[4];
    Epilogue epilogue;
    Type type;
};

static const Case CASES[] = {
    {"8B q, k, v", 4096, {4096, 1024, 1024}, STORE, FP8},
    {"8B out", 4096, {4096}, ADD, FP8},
    {"8B gate, up", 4096, {12288, 12288}, GATE, FP8},
    {"8B down", 12288, {4096}, ADD, FP8},
    {"8B logits", 4096, {151936}, STORE, F16},
    {"27B q, k, v", 5120, {12288, 1024, 1024}, STORE, FP8},
    {"27B DeltaNet in", 5120, {10240, 6144, 48, 48}, STORE, FP8},
    {"27B out", 6144, {5120}, ADD, FP8},
    {"27B gate, up", 5120, {17408, 17408}, GATE, FP8},
    {"27B down", 17408, {5120}, ADD, FP8},
    {"27B logits", 5120, {248320}, STORE, F16},
};

static Linear linear_of(const Case &c) {
    Linear w = {};
    for (int rows : c.rows) {
        if (rows == 0) break;
        Matrix &part = w.part[w.n_parts++];
        part.type = c.type;
        part.rows = rows;
        part.cols = c.cols;
        part.block_rows = 128;
        part.block_cols = SCALE_COLS;
    }
    return w;
}

static void print_plan(const char *card, int sms, int shared_kb) {
    static const int counts[] = {1, 16, 32, 64, 2048};
    Gpu g = {};
    g.sms = sms;
    g.shared_per_sm = shared_kb << 10;
    printf("| %s | 1 to 8 tokens | 16 | 32 | 64 | 2,048 |\n|---|---|---|---|---|---|\n", card);
    for (const Case &c : CASES) {
        Linear w = linear_of(c);
        printf("| %s |", c.name);
        for (int tokens : counts) {
            Tile t = TILES[tile_for(tokens)];
            dim3 grid = plan_linear(&g, t, &w, tokens, c.epilogue);
            double running = fmin((double)grid.x * grid.y * grid.z / sms, blocks_that_fit(&g, t));
            printf(" %u × %u, %.0f KB |", grid.x * grid.y, grid.z, running * bytes_in_flight(t) / 1024);
        }
        printf("\n");
    }
    printf("\n");
}

struct Bench {
    char *weights, *in, *out;
    size_t weight_bytes;
};

// Multiplies by one copy of the matrix after another, so that none is found in the cache.
static double time_product(const Bench &bench, const Case &c, int tokens, int size, dim3 grid, bool chosen) {
    Linear w = linear_of(c);
    int rows = c.rows[0] + c.rows[1] + c.rows[2] + c.rows[3];
    size_t bytes = (size_t)rows * c.cols * type_size(c.type);
    size_t copies = MIN(bench.weight_bytes / bytes, SIZE(24, 2));
    Rows out = {bench.out, c.epilogue == GATE ? F16 : F32, tokens, c.epilogue == GATE ? rows / 2 : rows};
    Rows in = {bench.in, F16, tokens, c.cols};

    auto launch_all = [&] {
        const char *next = bench.weights;
        for (size_t copy = 0; copy < copies; copy++) {
            for (Matrix &m : w.part) {
                m.data = next;
                m.scales = (const float *)bench.in;
                next += (size_t)m.rows * m.cols * type_size(m.type);
            }
            MatmulArgs args = matmul_args(gpu, out, in, c.epilogue);
            args.w = w;
            args.gating.activation = SILU;
            launch_matmul(gpu, args, size, grid);
        }
    };
    double seconds = time_graph(launch_all) / (double)copies;

    printf("%-16s %6d %4d x %-4d %5u %9.1f %5.0f%% %8.1f %s\n", c.name, tokens, TILES[size].rows,
           TILES[size].tokens, grid.z, seconds * 1e6, percent_of_ceiling((double)bytes, seconds),
           2e-12 * tokens * rows * c.cols / seconds, chosen ? "*" : "");
    return seconds;
}

struct Choice {  // of a tile and a split, for one matrix
    double seconds = INFINITY;
    int size = 0;
    unsigned splits = 0;
};

struct Verdict {
    Choice planned, best;
    double loss() const { return planned.seconds / best.seconds - 1; }
};

// Tries the neighbouring tiles as they would be planned, and the planned tile in other splits. From 33 to 64
// tokens the last block of a split has the most to add up, so there it tries every one.
static Verdict sweep_case(const Bench &bench, const Case &c, int tokens) {
    Verdict verdict;
    Linear w = linear_of(c);
    int own = tile_for(tokens);
    for (int size = MAX(own - 1, 0); size <= MIN(own + 1, (int)COUNT(TILES) - 1); size++) {
        Tile t = TILES[size];
        dim3 grid = plan_linear(gpu, t, &w, tokens, c.epilogue);
        unsigned planned = grid.z;
        std::set<unsigned> all = {1, MAX(planned / 2, 1), planned, planned + 1, 2 * planned};
        for (unsigned splits = 1; tokens > 32 && tokens <= 64 && splits < planned; splits++)
            all.insert(splits);

        for (unsigned splits : all) {
            size_t scratch = (size_t)grid.x * grid.y * splits * t.rows * t.tokens * sizeof(float);
            if (splits != planned && (size != own || scratch > bench.weight_bytes / 4)) continue;
            grid.z = splits;
            bool chosen = size == own && splits == planned;
            Choice choice = {time_product(bench, c, tokens, size, grid, chosen), size, splits};
            if (chosen) verdict.planned = choice;
            if (choice.seconds < verdict.best.seconds) verdict.best = choice;
        }
    }
    return verdict;
}

static void sweep_tokens(const Bench &bench, int tokens) {
    double planned = 0, best = 0;
    Verdict worst;
    const char *worst_name = NULL;
    for (Case c : CASES) {
        if (c.type != FP8 && tokens > 64) continue;  // only a step's outputs have logits
        if (EMULATED && c.epilogue != GATE && tokens > 1) continue;
        c.cols /= SIZE(1, 32);
        for (int &rows : c.rows) rows = CEIL_DIV(rows, SIZE(1, 256));

        Verdict verdict = sweep_case(bench, c, tokens);
        planned += verdict.planned.seconds;
        best += verdict.best.seconds;
        if (worst_name && verdict.loss() <= worst.loss()) continue;
        worst = verdict;
        worst_name = c.name;
    }

    Tile t = TILES[worst.best.size];
    printf(SUMMARY "%4d tokens: the plan loses %.0f%%; most in %s, %.0f%% to %d x %d split %u (planned %u)\n",
           tokens, 100 * (planned / best - 1), worst_name, 100 * worst.loss(), t.rows, t.tokens,
           worst.best.splits, worst.planned.splits);
}

static void sweep() {
    open_bare_gpu();
    measure_ceiling();
    size_t bytes = (size_t)SIZE(2560, 4) << 20;
    Bench bench = {noise(bytes), noise(bytes / 8), noise(bytes / 8), bytes};
    gpu->scratch = {(float4 *)noise(bytes / 4), (unsigned *)gpu->allocate(gpu, bytes / 64)};  // for any split

    printf("%-16s tokens        tile split        µs   read  TFLOP/s\n", "matrix");
    for (int tokens : {1, 8, 16, 32, 33, 48, 64, 256, 2048})
        if (!EMULATED || tokens == 1 || tokens == 33) sweep_tokens(bench, tokens);
    gpu->close(gpu);
}

// ---- Models -----------------------------------------------------------------

struct Shape {  // of a step: `count` new tokens for each sequence, after `past` that are in the cache
    int sequences, count, past;
    bool in_summary;
};

static std::vector<Gpu *> cards_of(Model *m) {
    std::vector<Gpu *> cards;
    for (Model *stage = m; stage; stage = stage->previous) cards.push_back((Gpu *)stage->backend);
    return cards;
}

static bool fits(const ModelInfo *info, Shape shape) {
    int length = shape.past + shape.count;
    if (length > info->limits.max_context) return false;
    if (info->n_slots && shape.sequences > info->n_slots) return false;
    return shape.sequences * CEIL_DIV(length, PAGE_TOKENS) <= info->n_pages;
}

// Each sequence continues with the best token of `last`, and leaves its new summary there. A sequence's pages
// are the same whatever its length.
static void step(Model *m, std::vector<Summary> &last, int count, int past) {
    const ModelInfo *info = model_info(m);
    int n = (int)last.size();
    int each = CEIL_DIV(past + count, PAGE_TOKENS);

    std::vector<int> pages((size_t)n * each), outputs;
    std::vector<Token> tokens;
    std::vector<Span> spans;
    for (int s = 0; s < n; s++) {
        int slot = info->n_slots ? s : NO_SLOT;
        for (int i = 0; i < each; i++) pages[(size_t)s * each + i] = i * n + s;
        spans.push_back({s * count, count, &pages[(size_t)s * each], past ? slot : NO_SLOT});
        for (int t = 0; t < count; t++)
            tokens.push_back({(last[s].best[0].id + 7 * t + s) % info->vocab_size, past + t, s,
                              t == count - 1 ? slot : NO_SLOT});
        outputs.push_back((s + 1) * count - 1);
    }

    Error error;
    Batch batch = {n * count, n, n, tokens.data(), spans.data(), outputs.data(), NULL, NULL, NULL, NULL};
    if (!model_step(last.data(), m, &batch, &error)) give_up("%s", error.message);
}

static double time_step(Model *m, Shape shape) {
    std::vector<Summary> last(shape.sequences);
    for (Gpu *g : cards_of(m)) forget_graphs(g);
    return best_seconds([&] { step(m, last, shape.count, shape.past); });
}

struct Mode {
    const char *name;
    bool graphs, overlap;
};

static void set_mode(Model *m, Mode mode) {
    for (Gpu *g : cards_of(m)) {
        forget_graphs(g);
        g->use_graphs = mode.graphs;
        g->use_overlap = mode.overlap;
    }
}

// Two sequences decode greedily. A race between blocks or kernels would show as a bit that differs from one
// run to the next. The same runs show what graphs and overlap gain, and what it costs to record a graph.
static bool is_repeatable(Model *m) {
    const int PROMPT = SIZE(150, 5), STEPS = SIZE(64, 2);
    if (!fits(model_info(m), {2, STEPS, PROMPT, false})) give_up("the cache is too small");
    Gpu *g = cards_of(m)[0];
    const Mode usual = {"as opened", g->use_graphs, g->use_overlap};
    const Mode modes[] = {
        usual,
        {"again", usual.graphs, usual.overlap},
        {"no graphs", false, usual.overlap},
        {"no overlap", usual.graphs, false},
        {"neither", false, false},
    };

    bool all_same = true, all_recorded = true;
    std::vector<Summary> first;
    Text line = {};
    for (Mode mode : modes) {
        set_mode(m, mode);
        std::vector<Summary> all, last(2);
        std::vector<double> seconds;
        for (int i = 0; i <= STEPS; i++) {
            double start = clock_seconds();
            step(m, last, i ? 1 : PROMPT, i ? PROMPT + i - 1 : 0);
            seconds.push_back(clock_seconds() - start);
            if (!isfinite(last[0].log_sum)) give_up("the logits are not finite");
            all.insert(all.end(), last.begin(), last.end());
        }

        // The timings are still worth having after either of these faults.
        if (first.empty()) first = all;
        bool same = !memcmp((char *)first.data(), (char *)all.data(), all.size() * sizeof(Summary));
        bool recorded = g->use_graphs == mode.graphs;
        if (!same) printf("FAILED: %s, the steps gave other bits\n", mode.name);
        if (!recorded) printf("FAILED: %s, a graph could not be recorded\n", mode.name);
        if (!same) all_same = false;
        if (!recorded) all_recorded = false;

        double best = *std::min_element(seconds.begin() + 1, seconds.end());
        if (!strcmp(mode.name, "again")) {
            text_printf(&line, ", a recording %+.1f", 1e3 * (seconds[1] - best));
        } else {
            text_printf(&line, "%s%s %.2f", line.length ? ", " : "", mode.name, 1e3 * best);
        }
    }

    set_mode(m, usual);
    printf(SUMMARY "%s bits in each mode. ms: %s\n", all_same ? "the same" : "NOT the same", line.data);
    text_free(&line);
    return all_same && all_recorded;
}

struct Traffic {  // the bytes that a step must move, by operation. Activations are left out
    double matmul, matmul_add, matmul_gated, experts, attend, delta_rule;
    double all() const { return matmul + matmul_add + matmul_gated + experts + attend + delta_rule; }
};

static double bytes_of(const Linear &w) {
    double bytes = 0;
    for (int i = 0; i < w.n_parts; i++)
        bytes += (double)w.part[i].rows * w.part[i].cols * (double)type_size(w.part[i].type);
    return bytes;
}

static Traffic traffic_of(Model *m, Shape shape) {
    Traffic t = {};
    t.matmul = bytes_of(m->output);
    for (Model *stage = m; stage; stage = stage->previous) {
        for (const Layer *w = stage->layers; w < stage->layers + stage->n_layers; w++) {
            t.matmul +=
                bytes_of(w->attention.qkv) + bytes_of(w->delta_net.in) + bytes_of(w->experts.router.scores);
            t.matmul_add += bytes_of(w->attention.out) + bytes_of(w->delta_net.out) + bytes_of(w->mlp.down);
            t.matmul_gated += bytes_of(w->mlp.gate_up);
            if (!w->sparse) continue;

            // The experts that at least one token takes, if tokens choose evenly. Each is three matrices of
            // FP8.
            const Router &router = w->experts.router;
            double missed = pow(1 - (double)router.top_k / router.n_experts, shape.sequences * shape.count);
            t.experts +=
                (1 - missed) * router.n_experts * 3 * w->experts.intermediate_size * m->embedding.cols;
        }
    }

    const ModelInfo *info = model_info(m);
    t.attend = shape.sequences * info->page_bytes * (shape.past + shape.count) / PAGE_TOKENS;
    t.delta_rule = shape.sequences * info->slot_bytes * 2;  // read, and written back
    return t;
}

// The time that a step saves when one operation is left out. Its output goes stale, so with experts the
// routes may change as well.
template <class... Arguments>
static void time_without(Text *line, const char *name, void (*Backend::*operation)(Backend *, Arguments...),
                         double bytes, Model *m, Shape shape, double whole) {
    auto real = m->backend->*operation;
    m->backend->*operation = [](Backend *, Arguments...) {};
    double seconds = whole - time_step(m, shape);
    m->backend->*operation = real;

    text_printf(line, " %s %.2f", name, 1e3 * seconds);
    if (bytes > 0 && seconds > 0 && shape.count == 1)
        text_printf(line, " (%.0f%%)", percent_of_ceiling(bytes, seconds));
}

static void time_operations(Model *m, Shape shape, double whole, bool in_summary) {
    Traffic t = traffic_of(m, shape);
    Text line = {};
#define TIME(operation, bytes) time_without(&line, #operation, &Backend::operation, bytes, m, shape, whole)
    TIME(norm, 0);
    TIME(matmul, t.matmul);
    TIME(matmul_add, t.matmul_add);
    TIME(rotate_and_store, 0);
    TIME(attend, t.attend);
    TIME(summarize, 0);
    if (t.matmul_gated > 0) TIME(matmul_gated, t.matmul_gated);
    if (t.experts > 0) {
        auto route = m->backend->route;  // the two go together: the experts empty the lists that it fills
        m->backend->route = [](Backend *, Candidate *, Rows, const Router *) {};
        TIME(experts, t.experts);
        m->backend->route = route;
    }
    if (t.delta_rule > 0) {
        TIME(convolve, 0);
        TIME(delta_rule, t.delta_rule);
    }
    printf("%s%d x %d after %d, ms:%s\n", in_summary ? SUMMARY : "", shape.sequences, shape.count, shape.past,
           line.data);
    text_free(&line);
}

static bool measure_model(char **arguments) {
    static const Shape on_a_card[] = {
        {1, 1, 128, true},   {8, 1, 128, false},  {16, 1, 128, false},  {33, 1, 128, false},
        {64, 1, 128, true},  {1, 1, 4096, false}, {16, 1, 3000, false}, {64, 1, 3000, true},
        {1, 1, 32768, true}, {1, 512, 0, false},  {1, 2048, 0, true},   {1, 2048, 6144, false},
    };
    static const Shape emulated[] = {{1, 1, 128, true}, {2, 5, 0, true}, {1, 1, 1 << 20, false}};
    const Shape *shapes = SIZE(on_a_card, emulated);

    open_bare_gpu();
    measure_ceiling();
    gpu->close(gpu);

    Options options = rig_options(arguments);
    bool plain = !options.fp8_cache && !options.fp8_prompts && options.pipeline_parallel_size < 2;
    Model *m = rig_open(arguments, DEVICE_CUDA);
    const ModelInfo *info = model_info(m);
    bool repeatable = is_repeatable(m);

    // Whole steps come first, in case the time runs out.
    std::vector<double> seconds(SIZE(COUNT(on_a_card), COUNT(emulated)));
    for (size_t i = 0; i < seconds.size(); i++) {
        Shape s = shapes[i];
        printf("%s%2d x %4d tokens after %5d: ", s.in_summary ? SUMMARY : "", s.sequences, s.count, s.past);
        if (!fits(info, s)) {
            printf("more than the cache holds\n");
            continue;
        }
        seconds[i] = time_step(m, s);
        double tokens = s.sequences * s.count;
        printf("%7.2f ms, %6.0f tok/s, %3.0f%%, %3.0f TFLOP/s\n", seconds[i] * 1e3, tokens / seconds[i],
               percent_of_ceiling(traffic_of(m, s).all(), seconds[i]),
               tokens * info->active_flops / seconds[i] / 1e12);
    }

    // The summary has room for the operations of one token and of a prompt.
    for (size_t i = 0; i < seconds.size() && !m->previous; i++) {
        Shape s = shapes[i];
        if (!seconds[i] || !s.in_summary) continue;
        if (EMULATED && (i > 0 || !plain)) continue;
        time_operations(m, s, seconds[i], plain && s.sequences == 1 && s.past <= 128);
    }
    model_close(m);
    return repeatable;
}

static int run(int argc, char **argv) {
    const char *task = argc > 1 ? argv[1] : "";
    setvbuf(stdout, NULL, _IOLBF, 0);

    if (!strcmp(task, "model") && argc > 2) return measure_model(argv + 2) ? EXIT_SUCCESS : EXIT_FAILURE;
    if (!strcmp(task, "card")) {
        describe_card();
    } else if (!strcmp(task, "plan")) {
        print_plan("H100", 132, 228);
        print_plan("L40S", 142, 100);
    } else if (!strcmp(task, "sweep")) {
        sweep();
    } else {
        fprintf(stderr, "usage: measure card | plan | sweep | model FOLDER [flags]\n");
        return 2;
    }
    return EXIT_SUCCESS;
}

}  // namespace measure

#if EMULATED  // on a card, kit.cu has the entry
int main(int argc, char **argv) { return measure::run(argc, argv); }
#endif
