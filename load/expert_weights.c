/* expert_weights.c: the tensors of a mixture of experts, in each of the ways in which they are stored.
 *
 *   1. The experts   one by one, or in stacks
 *   2. The router, and the whole */
#include <stdio.h>
#include <stdlib.h>

#include "load/formats.h"
#include "load/rearrange.h"

// ---- 1. The experts ---------------------------------------------------------

// A stack of one matrix from each expert.
static Matrix require_stack(Loader *l, const char *name, const char *suffix, int rows, int cols) {
    Matrix w = loader_require(l, name, suffix, rows, cols, BF16);
    if (w.type == FP8)
        loader_fault(l, "%smlp.experts are fused and FP8. FP8 experts must be stored one by one", l->scope);
    return w;
}

static void add_piece(Loader *l, Linear *w, Matrix stack, int index, int rows) {
    linear_add(w, loader_hand_over(l, loader_piece(l, stack, index, rows), PROJECTION));
}

// Some checkpoints stack all of a layer's experts in two tensors.
static void load_fused_experts(Loader *l, Mlp *mlps, int E, int I) {
    int C = l->config->hidden_size;
    Matrix gate_up = require_stack(l, "mlp.experts.gate_up_proj", "", E * 2 * I, C);  // (E, 2, I, C)
    Matrix down = require_stack(l, "mlp.experts.down_proj", "", E * C, I);            // (E, C, I)

    for (int e = 0; e < E; e++) {
        add_piece(l, &mlps[e].gate_up, gate_up, 2 * e, I);
        add_piece(l, &mlps[e].gate_up, gate_up, 2 * e + 1, I);
        add_piece(l, &mlps[e].down, down, e, C);
    }
}

// MLX stacks them in three, each with any biases. `module` is what holds those.
static void load_switched_experts(Loader *l, Mlp *mlps, int E, int I, const char *module) {
    static const char *const parts[] = {"gate_proj", "up_proj", "down_proj"};
    int C = l->config->hidden_size;

    for (int part = 0; part < 3; part++) {
        char name[64];
        snprintf(name, sizeof name, "%s.%s", module, parts[part]);
        bool is_down = part == 2;
        int rows = is_down ? C : I;
        Matrix stack = require_stack(l, name, ".weight", E * rows, is_down ? I : C);
        float *stored =
            l->config->expert.activation == CLAMPED ? loader_read_floats(l, name, ".bias", E, rows) : NULL;
        const float *biases = stored ? loader_on_device(l, stored, (size_t)E * rows * sizeof *stored) : NULL;
        free(stored);

        for (int e = 0; e < E; e++) {
            stack.bias = biases ? biases + (size_t)e * rows : NULL;
            add_piece(l, is_down ? &mlps[e].down : &mlps[e].gate_up, stack, e, rows);
        }
    }
}

static void load_separate_experts(Loader *l, Mlp *mlps, int E) {
    for (int e = 0; e < E && !l->failed; e++) {
        char name[32];
        snprintf(name, sizeof name, "mlp.experts.%d", e);
        loader_mlp(l, &mlps[e], name);
    }
}

// One expert's matrix (rows, cols) from a stack. Stacks of floats hold theirs transposed.
static Matrix alternating_piece(Loader *l, Matrix stack, int e, int rows, int cols) {
    if (stack.type == PACKED) return loader_piece(l, stack, e, rows);

    Matrix stored = loader_piece(l, stack, e, cols);
    Matrix w = rearrange_as_floats(l, stored, (Runs){.length = cols, .count = 1}, true);
    if (w.data) release_pages(stored.data, format_bytes(stored.type, (size_t)rows * cols));
    return w;
}

static Matrix require_alternating(Loader *l, const char *name, int E, int rows, int cols) {
    bool is_packed = !loader_find(l, name, "");
    return is_packed ? require_stack(l, name, "", E * rows, cols)
                     : require_stack(l, name, "", E * cols, rows);
}

// gpt-oss stacks them in two, and its gate and up take alternate rows.
static void load_alternating_experts(Loader *l, Mlp *mlps, int E, int I) {
    int C = l->config->hidden_size;
    Matrix gate_up = require_alternating(l, "mlp.experts.gate_up_proj", E, 2 * I, C);
    Matrix down = require_alternating(l, "mlp.experts.down_proj", E, C, I);

    for (int e = 0; e < E && !l->failed; e++) {
        Matrix both = alternating_piece(l, gate_up, e, 2 * I, C);
        for (int part = 0; part < 2; part++) {
            Runs rows = {.first = part, .length = 1, .stride = 2, .count = I};
            linear_add(&mlps[e].gate_up, loader_hand_over(l, rearrange_rows(l, both, &rows, 1), PROJECTION));
        }
        if (both.data) release_pages(both.data, format_bytes(both.type, (size_t)2 * I * C));
        linear_add(&mlps[e].down, loader_hand_over(l, alternating_piece(l, down, e, C, I), PROJECTION));
    }
}

// Its biases are stacked likewise.
static void load_alternating_biases(Loader *l, Mlp *mlps, int E, int I) {
    int C = l->config->hidden_size;
    size_t count = (size_t)E * I;
    float *stored = loader_read_floats(l, "mlp.experts.gate_up_proj_bias", "", E, 2 * I);  // (E, I, 2)
    float *downs = loader_read_floats(l, "mlp.experts.down_proj_bias", "", E, C);

    if (stored && downs) {
        float *apart = allocate(2 * count, sizeof *apart);  // (2, E, I)
        for (size_t i = 0; i < 2 * count; i++) apart[i % 2 * count + i / 2] = stored[i];
        const float *gate_up = loader_on_device(l, apart, 2 * count * sizeof *apart);
        const float *down = loader_on_device(l, downs, (size_t)E * C * sizeof *downs);
        free(apart);

        for (size_t e = 0; e < (size_t)E && !l->failed; e++) {
            mlps[e].gate_up.part[0].bias = gate_up + e * I;
            mlps[e].gate_up.part[1].bias = gate_up + count + e * I;
            mlps[e].down.part[0].bias = down + e * C;
        }
    }
    free(stored);
    free(downs);
}

static void load_routed_experts(Loader *l, Mlp *mlps, int E, int I) {
    bool alternating = l->config->family->experts == CLAMPED_EXPERTS;
    bool separate = loader_has(l, "mlp.experts.0.up_proj", ".weight");  // as stand-ins always are
    bool fused = !separate && loader_has(l, "mlp.experts.gate_up_proj", "");
    const char *stacks = alternating ? "mlp.experts" : "mlp.switch_mlp";
    if (!separate &&
        loader_has(l, alternating ? "mlp.experts.gate_proj" : "mlp.switch_mlp.gate_proj", ".weight")) {
        load_switched_experts(l, mlps, E, I, stacks);
        return;
    }

    if (fused && alternating) {
        load_alternating_experts(l, mlps, E, I);
    } else if (fused) {
        load_fused_experts(l, mlps, E, I);
    } else {
        load_separate_experts(l, mlps, E);
    }
    if (alternating && !loader_has(l, "mlp.experts.0.up_proj.bias", ""))
        load_alternating_biases(l, mlps, E, I);
}

// ---- 2. The router, and the whole -------------------------------------------

static void load_router(Loader *l, Router *w) {
    const Config *c = l->config;
    int E = w->n_experts;
    loader_add(l, &w->scores, "mlp.gate", E, c->hidden_size, PRECISE);
    if (n_scores(w) > E) loader_add(l, &w->scores, "mlp.shared_expert_gate", 1, c->hidden_size, PRECISE);

    // These biases may lie near 30 and differ by tenths. They stay float32, as all small tensors do.
    if (w->by_sigmoid) {
        w->choice_bias = loader_floats(l, "mlp.gate.e_score_correction_bias", "", 1, E, 0);
        w->gains = loader_constant(l, E, c->expert_gain);
    }
    if (c->family->experts == BESIDE_MLP)
        w->gains = loader_floats(l, "router.per_expert_scale", "", 1, E, l->tensors ? 0 : 1);
}

void weights_experts(Loader *l, Experts *w) {
    Router *router = &w->router;
    int E = router->n_experts;
    Mlp *mlps = allocate(E + 1, sizeof *mlps);
    for (int e = 0; e <= E; e++) {
        mlps[e] = l->config->expert;
        mlps[e].intermediate_size = e < E ? w->intermediate_size : w->shared_size;
    }

    // Every token reads the router and the shared expert.
    load_router(l, router);
    if (router->has_shared) loader_mlp(l, &mlps[E], "mlp.shared_expert");

    // Of the others it reads only a few.
    double share = l->share;
    l->share *= (double)router->top_k / E;
    load_routed_experts(l, mlps, E, w->intermediate_size);
    l->share = share;

    w->mlps = loader_on_device(l, mlps, (E + 1) * sizeof *mlps);
    free(mlps);
}
