/* gguf.c: a GGUF file: its text, and one step of its model.
 *
 * An input is the file itself. Or, since nearly any change to that breaks some length, it describes one: a
 * line {"keys": {KEY: VALUE}, "tensors": {NAME: [TYPE, SIZE...]}}, and then bytes to repeat as data. */
#include "checkpoint.h"
#include "load/blocks.h"

enum { AS_U32 = 4, AS_BOOL = 7, AS_STRING = 8, AS_LIST = 9, AS_F64 = 12 };  // the types of values
enum { ALIGNMENT = 32, MAX_DATA = 1 << 20 };

static void put_u32(Text *out, uint32_t number) { text_add(out, &number, sizeof number); }
static void put_u64(Text *out, uint64_t number) { text_add(out, &number, sizeof number); }

static void put_string(Text *out, const char *string) {
    Text bytes = {0};
    json_bytes(&bytes, string ? string : "");
    put_u64(out, bytes.length);
    text_add(out, bytes.data, bytes.length);
    text_free(&bytes);
}

static uint32_t whole(const cJSON *value) { return (uint32_t)fmin(fmax(value->valuedouble, 0), UINT32_MAX); }

static uint32_t type_of(const cJSON *value) {
    if (cJSON_IsArray(value)) return AS_LIST;
    if (cJSON_IsBool(value)) return AS_BOOL;
    if (!cJSON_IsNumber(value)) return AS_STRING;
    return value->valuedouble == whole(value) && !json_is_float(value) ? AS_U32 : AS_F64;
}

// A list's items all take the type of its first.
static void put_value(Text *out, const cJSON *value, uint32_t type) {
    if (type == AS_U32) put_u32(out, whole(value));
    if (type == AS_F64) text_add(out, &value->valuedouble, sizeof value->valuedouble);
    if (type == AS_BOOL) text_put_char(out, cJSON_IsTrue(value) ? 1 : 0);
    if (type == AS_STRING) put_string(out, value->valuestring);
    if (type != AS_LIST) return;

    uint32_t item_type = type_of(value->child);
    put_u32(out, item_type);
    put_u64(out, cJSON_GetArraySize(value));
    const cJSON *item;
    cJSON_ArrayForEach (item, value) put_value(out, item, item_type);
}

// Returns the bytes that the tensor takes, with its padding.
static size_t put_entry(Text *out, const cJSON *tensor, size_t offset) {
    const cJSON *first = tensor->child;
    uint32_t type = first ? whole(first) : 0;
    const BlockType *blocks = block_type_find((int)type);
    double bytes = blocks ? blocks->bytes : type == 0 ? 4 : 2;

    put_string(out, tensor->string);
    put_u32(out, cJSON_GetArraySize(tensor) - 1);
    for (const cJSON *size = first ? first->next : NULL; size; size = size->next) {
        put_u64(out, whole(size));
        bytes *= whole(size);
    }
    put_u32(out, type);
    put_u64(out, offset);

    if (blocks) bytes /= blocks->weights;
    return CEIL_DIV((size_t)fmin(bytes, MAX_DATA), ALIGNMENT) * ALIGNMENT;
}

static void put_file(Text *out, const cJSON *description, Slice pattern) {
    const cJSON *keys = json_get(description, "keys");
    const cJSON *tensors = json_get(description, "tensors");
    text_put(out, "GGUF");
    put_u32(out, 3);
    put_u64(out, cJSON_GetArraySize(tensors));
    put_u64(out, cJSON_GetArraySize(keys));

    const cJSON *item;
    cJSON_ArrayForEach (item, keys) {
        put_string(out, item->string);
        put_u32(out, type_of(item));
        put_value(out, item, type_of(item));
    }

    size_t offset = 0;
    cJSON_ArrayForEach (item, tensors) offset += put_entry(out, item, offset);
    while (out->length % ALIGNMENT) text_put_char(out, 0);
    put_repeated(out, pattern, MIN(offset, MAX_DATA));
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    Slice pattern = {(const char *)data, size};
    cJSON *description = take_json_line(&pattern);
    Text file = {0};
    if (description) {
        put_file(&file, description, pattern);
    } else {
        text_add(&file, data, size);
    }
    write_file(scratch_folder(), "model.gguf", text_slice(&file));

    Path path = path_join(scratch_folder(), "model.gguf");
    Options options = options_of(description);
    load_and_step(path.text, &options);
    load_and_encode(path.text);
    cJSON_Delete(description);
    text_free(&file);
    return 0;
}
