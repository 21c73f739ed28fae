/* replay.c: drives a fuzz target without libFuzzer, and does the same each time.
 *
 *     build/fuzz/NAME-replay NAME COUNT    each of the target's seeds, and then COUNT changed copies of them
 *
 * Each input is saved before it runs, so the one that ends the process can be tried again under libFuzzer. */
#include <unistd.h>

#include "fuzz.h"
#include "load/disk.h"

enum { MOST_SECONDS = 120 };  // for one input, past which it is taken to hang

static void try_input(const char *name, const Text *input) {
    write_file("build/fuzz", disk_path("%s-input", name).text, text_slice(input));

    // With no room after it, a read past its end is seen.
    uint8_t *exact = malloc(MAX(input->length, 1));
    EXPECT(exact);
    memcpy(exact, input->data, input->length);
    alarm(MOST_SECONDS);
    LLVMFuzzerTestOneInput(exact, input->length);
    free(exact);
}

int main(int argc, char **argv) {
    EXPECT(argc == 3);
    const char *name = argv[1];
    FileNames seeds = disk_list(path_join(SEEDS, name).text);
    EXPECT(seeds.count > 0);

    long n_inputs = seeds.count + strtol(argv[2], NULL, 10);
    for (long i = 0; i < n_inputs; i++) {
        Text input = read_file(disk_path(SEEDS "/%s/%03ld", name, i % seeds.count).text);
        uint64_t n_changes = i < seeds.count ? 0 : 1 + scramble(i) % 3;
        for (uint64_t j = 0; j < n_changes; j++) mutate(&input, 3 * i + j);
        try_input(name, &input);
        text_free(&input);
    }
    file_names_free(&seeds);
    return 0;
}
