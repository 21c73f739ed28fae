# make fuzz: each tests/fuzz/NAME.c under libFuzzer and the sanitizers, for FUZZ_SECONDS. Also: make fuzz-NAME.
# Inputs start from tests/fuzz/NAME.seeds, cut at its lines of "----", and tokens from NAME.dict if there is one.

FUZZ_SECONDS ?= 600
FUZZERS      := $(basename $(notdir $(wildcard tests/fuzz/*.c)))
FUZZ_CC       = clang -std=c11 -D_GNU_SOURCE -I. -pthread -march=$(ARCH) $(SANITIZE)

.PHONY: fuzz
.PRECIOUS: build/fuzz/%.o build/fuzz/%-fuzzer

build/fuzz/%.o: %.c
	@mkdir -p $(@D)
	$(FUZZ_CC) -fsanitize=fuzzer-no-link -MMD -c -o $@ $<

# An archive, so that a fuzzer may include a source file to reach its static functions. The kernels parse
# nothing, and take clang many minutes to instrument.
build/fuzz/ponder.a: $(patsubst %.c,build/fuzz/%.o,$(filter-out cpu.c,$(SOURCES))) build/release/cpu.o
	rm -f $@ && $(AR) rcs $@ $^

build/fuzz/%-fuzzer: build/fuzz/tests/fuzz/%.o build/fuzz/ponder.a
	$(FUZZ_CC) -fsanitize=fuzzer -o $@ $^ $(LIBS)

fuzz-%: build/fuzz/%-fuzzer build/fixtures/made
	@mkdir -p build/fuzz/corpus/$*
	LC_ALL=C awk -v to=build/fuzz/corpus/$*/seed- '/^----$$/ { n++; next } { print > (to (n + 0)) }' tests/fuzz/$*.seeds
	$< -max_total_time=$(FUZZ_SECONDS) -timeout=25 -artifact_prefix=build/fuzz/$*- \
	    $(addprefix -dict=,$(wildcard tests/fuzz/$*.dict)) build/fuzz/corpus/$*

fuzz: $(FUZZERS:%=fuzz-%)
