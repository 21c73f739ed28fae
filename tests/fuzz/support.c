/* support.c: the checks and the files that fuzz targets share. fuzz.h describes each call. */
#include <ftw.h>
#include <sanitizer/asan_interface.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "fuzz.h"
#include "load/files.h"

// ---- Checks ----

void give_up(const char *file, int line, const char *condition) {
    fprintf(stderr, "%s:%d: not so: %s\n", file, line, condition);
    abort();
}

bool same_bytes(Slice a, Slice b) {
    return a.length == b.length && (!a.length || !memcmp(a.data, b.data, a.length));
}

bool is_utf8(Slice text) { return utf8_valid_prefix(text.data, text.length) == text.length; }

bool is_json(Slice text) {
    cJSON *value = json_parse(text.data, text.length, &(Error){0});
    bool parsed = value != NULL;
    cJSON_Delete(value);
    return parsed;
}

// ---- The system ----
// The linker sends the calls of each NAME to __wrap_NAME, and those of __real_NAME to the original.
// NOLINTBEGIN(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp)

// A machine so small that whatever fits in it is quick to load.
void __wrap_usable_memory(size_t *available, size_t *total) {
    *available = 8 << 20;
    *total = 8 << 20;
}

void *__real_mmap(void *address, size_t length, int protection, int flags, int file, off_t offset);
int __real_munmap(void *address, size_t length);

static size_t rest_of_page(size_t length) { return -length % (size_t)getpagesize(); }

// A mapping ends with a whole page, so a read past the end of a file would else go unseen.
void *__wrap_mmap(void *address, size_t length, int protection, int flags, int file, off_t offset) {
    char *mapping = __real_mmap(address, length, protection, flags, file, offset);
    if (mapping != MAP_FAILED) __asan_poison_memory_region(mapping + length, rest_of_page(length));
    return mapping;
}

int __wrap_munmap(void *address, size_t length) {
    __asan_unpoison_memory_region((char *)address + length, rest_of_page(length));
    return __real_munmap(address, length);
}

// NOLINTEND(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp)

// ---- Parts of an input ----

Slice take_until(Slice *input, const char *separator) {
    const char *found = memmem(input->data, input->length, separator, strlen(separator));
    Slice front = {input->data, found ? (size_t)(found - input->data) : input->length};
    size_t taken = front.length + (found ? strlen(separator) : 0);
    *input = (Slice){input->data + taken, input->length - taken};
    return front;
}

cJSON *take_json_line(Slice *input) {
    Slice line = take_until(input, "\n");
    return json_parse(line.data, line.length, &(Error){0});
}

Text text_copy(Slice bytes) {
    Text text = {0};
    text_add(&text, bytes.data, bytes.length);
    return text;
}

// Each copy doubles what there is.
void put_repeated(Text *out, Slice pattern, size_t length) {
    char *bytes = allocate(length + 1, 1);
    size_t filled = MIN(pattern.length, length);
    memcpy(bytes, pattern.data, filled);
    for (; filled && filled < length; filled *= 2)
        memcpy(bytes + filled, bytes, MIN(filled, length - filled));
    text_add(out, bytes, length);
    free(bytes);
}

// ---- Files ----

static char scratch[256];

static int remove_if_inside(const char *path, const struct stat *status, int kind, struct FTW *place) {
    (void)status;
    (void)kind;
    return place->level ? remove(path) : 0;
}

void empty_folder(const char *folder) {
    if (mkdir(folder, 0700)) EXPECT(!nftw(folder, remove_if_inside, 8, FTW_DEPTH | FTW_PHYS));
}

static void remove_scratch(void) {
    empty_folder(scratch);
    rmdir(scratch);
}

const char *scratch_folder(void) {
    if (*scratch) return scratch;
    snprintf(scratch, sizeof scratch, "%s/ponder-fuzz-XXXXXX", environment_or("TMPDIR", "/tmp"));
    EXPECT(mkdtemp(scratch));
    atexit(remove_scratch);

    // No input may lead to the user's own models, or to a hub.
    static const char *const homes[] = {"HOME",         "XDG_CACHE_HOME", "HF_HOME",
                                        "HF_HUB_CACHE", "PONDER_MODELS",  "HF_TOKEN_PATH"};
    for (size_t i = 0; i < COUNT(homes); i++) setenv(homes[i], path_join(scratch, "home").text, true);
    unsetenv("HF_TOKEN");
    setenv("HF_HUB_OFFLINE", "1", true);
    return scratch;
}

void write_file(const char *folder, const char *name, Slice bytes) {
    FILE *file = fopen(path_join(folder, name).text, "wb");
    EXPECT(file);
    EXPECT(!bytes.length || fwrite(bytes.data, bytes.length, 1, file) == 1);
    EXPECT(!fclose(file));
}

// Not by file_read, which drops a byte order mark and refuses some contents.
Text read_file(const char *path) {
    FILE *file = fopen(path, "rb");
    if (!file) give_up(path, 0, "it can be read. Has seeds.py run?");

    Text text = {0};
    char block[4096];
    while (!feof(file) && !ferror(file)) text_add(&text, block, fread(block, 1, sizeof block, file));
    fclose(file);
    return text;
}

// ---- Safetensors files ----
// A tensor's offsets must agree with its type and its shape, so a change to one alone is refused at once. An
// input therefore leaves the offsets out. It has the header on one line, and then bytes to repeat as data.

enum { MAX_DATA = 1 << 20 };

static double bytes_of_tensor(const cJSON *tensor) {
    const char *dtype = json_string(tensor, "dtype", "");
    double bits = strtod(dtype + strcspn(dtype, "123456789"), NULL);
    double bytes = bits >= 8 ? bits / 8 : 1;
    const cJSON *size;
    cJSON_ArrayForEach (size, json_get(tensor, "shape")) bytes *= size->valuedouble;
    return bytes;
}

// Returns the length of the data.
static size_t add_offsets(cJSON *header) {
    double end = 0;
    cJSON *tensor;
    cJSON_ArrayForEach (tensor, header) {
        double bytes = bytes_of_tensor(tensor);
        bool fits = bytes >= 0 && end + bytes <= MAX_DATA;
        if (!fits || !json_get(tensor, "shape") || json_get(tensor, "data_offsets")) continue;
        json_set(tensor, "data_offsets", cJSON_CreateDoubleArray((double[]){end, end + bytes}, 2));
        end += bytes;
    }
    return (size_t)end;
}

static void write_tensors(const char *folder, const char *name, Slice content) {
    Slice pattern = content;
    cJSON *header = take_json_line(&pattern);
    if (!header) {
        write_file(folder, name, content);
        return;
    }

    // The header, after its length.
    size_t data_length = add_offsets(header);
    Text file = {0};
    text_add(&file, &(uint64_t){0}, sizeof(uint64_t));
    json_write(&file, header, NULL);
    memcpy(file.data, &(uint64_t){file.length - sizeof(uint64_t)}, sizeof(uint64_t));

    put_repeated(&file, pattern, data_length ? data_length : pattern.length);
    write_file(folder, name, text_slice(&file));
    text_free(&file);
    cJSON_Delete(header);
}

void write_files(const char *folder, Slice input) {
    empty_folder(folder);
    take_until(&input, "== ");
    while (input.length) {
        Text name = text_copy(take_until(&input, "\n"));
        Slice content = take_until(&input, "\n== ");
        if (is_plain_file_name(name.data, strlen(name.data))) {
            bool has_tensors = strstr(name.data, ".safetensors") && !strstr(name.data, ".json");
            (has_tensors ? write_tensors : write_file)(folder, name.data, content);
        }
        text_free(&name);
    }
}
