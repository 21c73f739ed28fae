/* stored.c: the files that ponder writes or takes beside a model. An input's first line says which:
 *
 *   int4        the rest is damage to the file of --quantization int4
 *   cache       the rest is damage to the entries and the ledger of --prefix-cache-dir
 *   steer:...   the rest spells the file a.safetensors, for --steer with this scale
 *   any other   the rest spells the traces a.safetensors and b.safetensors, to compare
 *
 * Damage is a line of flags and then bytes. With the flag "s" the checksum is mended afterwards. */
#include <sys/stat.h>

#include "api/trace_parts.h"
#include "checkpoint.h"
#include "lib/checksum.h"
#include "load/archive_folder.h"
#include "load/int4.h"
#include "load/steer.h"

// ---- Damage ----

typedef struct {
    bool mends_sum, hits_head, repeats, cuts, extends;
    Slice bytes;
} Damage;

static Damage damage_of(Slice input) {
    Text flags = text_copy(take_until(&input, "\n"));
    Damage d = {.mends_sum = strchr(flags.data, 's'),
                .hits_head = strchr(flags.data, 'h'),
                .repeats = strchr(flags.data, 'r'),
                .cuts = strchr(flags.data, 'c'),
                .extends = strchr(flags.data, 'e'),
                .bytes = input};
    text_free(&flags);
    return d;
}

// Both formats are a head, which has a checksum at `sum_at`, and then what is summed.
static void write_damaged(const char *folder, const char *name, Slice sound, size_t head, size_t sum_at,
                          Damage d) {
    Text file = text_copy(sound);
    size_t start = d.hits_head ? 0 : head;
    size_t length = d.repeats ? file.length - start : MIN(d.bytes.length, file.length - start);
    for (size_t i = 0; i < length && d.bytes.length; i++)
        file.data[start + i] ^= d.bytes.data[i % d.bytes.length];

    if (d.extends) text_add(&file, d.bytes.data, d.bytes.length);
    if (d.mends_sum)
        memcpy(file.data + sum_at, &(uint64_t){checksum(file.data + head, file.length - head)}, 8);
    if (d.cuts) text_truncate(&file, d.bytes.length);
    write_file(folder, name, text_slice(&file));
    text_free(&file);
}

// ---- int4: whatever the file holds, the model loads ----

static void damage_int4(Damage d) {
    static Text sound;
    Path folder = path_join(scratch_folder(), "tiny");
    Options options = options_of(NULL);
    options.quantization = QUANTIZE_INT4;
    if (d.bytes.length % 2) options.device = DEVICE_CPU;

    if (!sound.length) {
        Text files = read_file(SEEDS "/tiny.files");
        write_files(folder.text, text_slice(&files));
        text_free(&files);
        EXPECT(load_and_step(folder.text, &options));
        sound = read_file(path_join(folder.text, "model" INT4_ENDING).text);
    }

    write_damaged(folder.text, "model" INT4_ENDING, text_slice(&sound), INT4_HEADER_BYTES, 24, d);
    EXPECT(load_and_step(folder.text, &options));
}

// ---- The disk cache: a damaged entry is never believed, and the limit holds ----

enum { N_ENTRIES = 4, CONTENT_BYTES = 64 };

static Entry entry_at(int depth) {
    Entry entry = {.label.depth = depth, .size = CONTENT_BYTES};
    memset(&entry.label.parent, depth, sizeof(Digest));
    memset(&entry.key, depth + 1, sizeof(Digest));
    return entry;
}

static void damage_entry(const char *inner, const char *name, Damage d) {
    const size_t head = entry_file_size(0);
    Text sound = read_file(path_join(inner, name).text);
    write_damaged(inner, name, text_slice(&sound), head, head - 8, d);
    text_free(&sound);
}

static int64_t bytes_of_entries(const char *inner) {
    int64_t total = 0;
    FileNames names = disk_list(inner);
    for (int i = 0; i < names.count; i++)
        if (strstr(names.items[i], ".entry")) total += disk_size(path_join(inner, names.items[i]).text);
    file_names_free(&names);
    return total;
}

static void damage_cache(const char *path, Damage d) {
    static const char content[CONTENT_BYTES] = "keys and values";
    Entry entries[N_ENTRIES + 1];
    for (int i = 0; i <= N_ENTRIES; i++) entries[i] = entry_at(i);

    // Fill it with one chain.
    Folder f;
    Error error;
    EXPECT(folder_open(&f, path, N_ENTRIES * entry_file_size(CONTENT_BYTES), &error));
    for (int i = 0; i < N_ENTRIES; i++) EXPECT(folder_write(&f, &entries[i], content, &error));

    // Damage the ledger, and one entry. Its name is its key in hexadecimal.
    Path inner = path_join(path, "ponder-prefixes");
    Text name = {0};
    for (size_t i = 0; i < sizeof(Digest); i++) text_printf(&name, "%02zx", 1 + d.bytes.length % N_ENTRIES);
    text_put(&name, ".entry");
    damage_entry(inner.text, name.data, d);
    write_file(inner.text, "ledger", d.bytes);
    text_free(&name);

    // Eviction reads the heads, before a look-up deletes what is unsound.
    EXPECT(folder_write(&f, &entries[N_ENTRIES], content, &error));
    EXPECT(folder_trim(&f, &error));
    EXPECT(bytes_of_entries(inner.text) <= f.limit);
    for (int i = 0; i <= N_ENTRIES; i++) {
        char found[CONTENT_BYTES];
        if (folder_read(found, &f, &entries[i]) && !d.mends_sum)
            EXPECT(!memcmp(found, content, sizeof found));
    }
    folder_close(&f);
}

// ---- Steering vectors and traces ----

static void read_steering(const char *folder, Slice scale) {
    Steering steering;
    Error error = {""};
    Path given = disk_path("%s/a.safetensors%.*s", folder, (int)scale.length, scale.data);
    bool ok = steering_read(&steering, given.text, 2, 4, &error);
    EXPECT(ok || *error.message);
    for (int depth = 0; ok && depth < steering.n_depths; depth++)
        for (int c = 0; steering.vectors[depth] && c < steering.width; c++)
            EXPECT(isfinite(steering.vectors[depth][c]));
    steering_free(&steering);
}

static void compare_traces(const char *folder) {
    Error error = {""};
    Tokens ids = {0};
    Tensors *a = tensors_open_file(path_join(folder, "a.safetensors").text, &error);
    Tensors *b = tensors_open_file(path_join(folder, "b.safetensors").text, &error);
    EXPECT((a && trace_read_ids(&ids, a, &error)) || *error.message);
    EXPECT((a && b && trace_compare(a, b, &error)) || *error.message);
    free(ids.items);
    tensors_close(a);
    tensors_close(b);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    Slice input = {(const char *)data, size};
    Slice kind = take_until(&input, "\n");
    Path folder = path_join(scratch_folder(), "files");

    if (slice_is(kind, "int4")) {
        damage_int4(damage_of(input));
    } else if (slice_is(kind, "cache")) {
        empty_folder(folder.text);
        damage_cache(folder.text, damage_of(input));
    } else if (kind.length >= 5 && !memcmp(kind.data, "steer", 5)) {
        write_files(folder.text, input);
        read_steering(folder.text, (Slice){kind.data + 5, kind.length - 5});
    } else {
        write_files(folder.text, input);
        compare_traces(folder.text);
    }
    return 0;
}
