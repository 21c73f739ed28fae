/* runner.c: runs the tests that TEST registered. Arguments choose tests by a part of their name or file. */
#include <ftw.h>
#include <stdarg.h>

#include "tests/test.h"

typedef struct {
    const char *file, *name;
    void (*run)(void);
} Test;

typedef enum { PASSED, FAILED, SKIPPED, N_OUTCOMES } Outcome;

static Test tests[1024];
static int n_tests;
static int n_failures;  // of the test that is running
static const char *skipped_because;
static Path folder;

void test_register(const char *file, const char *name, void (*run)(void)) {
    if (n_tests == COUNT(tests)) abort();
    tests[n_tests++] = (Test){.file = file, .name = name, .run = run};
}

void test_fail(const char *file, int line, const char *format, ...) {
    n_failures++;
    if (n_failures > 10) return;  // an exhaustive test can fail a million times

    va_list arguments;
    va_start(arguments, format);
    printf("  %s:%d: ", file, line);
    vprintf(format, arguments);
    printf("\n");
    va_end(arguments);
}

void test_skip(const char *why) { skipped_because = why; }

const char *test_folder(void) {
    if (folder.text[0]) return folder.text;

    // The first call makes it.
    const char *temporary = getenv("TMPDIR");
    folder = path_join(temporary ? temporary : "/tmp", "ponder-test-XXXXXX");
    if (!mkdtemp(folder.text)) abort();
    return folder.text;
}

Path test_write(const char *name, const void *bytes, size_t length) {
    Path path = path_join(test_folder(), name);
    FILE *file = fopen(path.text, "wb");
    if (!file) abort();
    if (fwrite(bytes, 1, length, file) != length) abort();
    if (fclose(file) != 0) abort();
    return path;
}

static int remove_entry(const char *path, const struct stat *status, int kind, struct FTW *walk) {
    (void)status;
    (void)kind;
    (void)walk;
    return remove(path);
}

// No words choose every test.
static bool is_chosen(const Test *test, int n_words, char **words) {
    for (int i = 0; i < n_words; i++)
        if (strstr(test->name, words[i]) || strstr(test->file, words[i])) return true;
    return n_words == 0;
}

static Outcome run_test(const Test *test) {
    n_failures = 0;
    skipped_because = NULL;
    double start = clock_seconds();
    test->run();
    double seconds = clock_seconds() - start;

    // A failure counts even in a test that went on to skip the rest.
    if (n_failures) {
        printf("FAIL %s (%.1f s)\n", test->name, seconds);
        return FAILED;
    }
    if (skipped_because) {
        printf("skip %s (%.1f s): %s\n", test->name, seconds, skipped_because);
        return SKIPPED;
    }
    printf("ok   %s (%.1f s)\n", test->name, seconds);
    return PASSED;
}

int main(int argc, char **argv) {
    setvbuf(stdout, NULL, _IOLBF, 0);   // so that a crash loses no line
    setenv("PONDER_SIMD", "exact", 0);  // most tests' bounds are those of float32

    int counts[N_OUTCOMES] = {0};
    for (int i = 0; i < n_tests; i++) {
        if (!is_chosen(&tests[i], argc - 1, argv + 1)) continue;
        Outcome outcome = run_test(&tests[i]);
        counts[outcome]++;
    }

    if (folder.text[0]) nftw(folder.text, remove_entry, 16, FTW_DEPTH | FTW_PHYS);
    printf("%d passed, %d failed, %d skipped\n", counts[PASSED], counts[FAILED], counts[SKIPPED]);

    // Words that choose no test are a mistake too.
    bool ran_any = counts[PASSED] + counts[SKIPPED] > 0;
    return counts[FAILED] || !ran_any ? EXIT_FAILURE : EXIT_SUCCESS;
}
