# The CPU kernels: their tests on each instruction set, and their speed beside llama.cpp's.
#
# make test-kernels   the tests, optimized, for each set that this machine or qemu-user can run
# make bench          LLAMA_CPP=folder of llama.cpp's binaries, BENCH=arguments: see docs/speed.md

.PHONY: test-kernels bench

KERNEL_SOURCES := run.c load/plain.c load/residual.c load/formats.c load/simd_sets.c lib/base.c lib/packed.c lib/threads.c \
                  lib/account.c tests/test_kernels.c tests/runner.c
KERNEL_HEADERS := core.h ponder.h load/formats.h load/model.h load/plain.h $(wildcard lib/*.h) tests/test.h
LINK_KERNELS    = $(COMPILE) -O2 -Werror -o $@ $(filter %.c %.o,$^) -lm

# This machine's sets are tested in the very objects of ./ponder.
build/kernels/here: $(SETS_$(MACHINE):%=build/release/cpu-%.o) $(KERNEL_SOURCES) $(KERNEL_HEADERS)
	@mkdir -p $(@D)
	$(LINK_KERNELS) -DEVERY_SIMD_SET

# Arm's run under qemu.
build/kernels/arm: override CC = aarch64-linux-gnu-gcc
build/kernels/arm: override ARCH = armv8-a
build/kernels/arm-%.o: cpu.c $(KERNEL_HEADERS)
	@mkdir -p $(@D)
	$(call compile_for,$*) -O3 -Werror -c -o $@ $<
build/kernels/arm: $(SETS_aarch64:%=build/kernels/arm-%.o) $(KERNEL_SOURCES) $(KERNEL_HEADERS)
	$(LINK_KERNELS) -DEVERY_SIMD_SET -static

# qemu lacks x86's newer sets. These run on any CPU with AVX2, with each missing instruction as a plain loop.
build/kernels/model-avx-vnni:    MODELLED = -DMODEL_AVX_VNNI
build/kernels/model-avx512-bf16: MODELLED = -DSIMD_PAIRS
build/kernels/model-%: cpu.c tests/simd_model.h $(KERNEL_SOURCES) $(KERNEL_HEADERS)
	@mkdir -p $(@D)
	$(COMPILE) $(WITH_AVX2) $(MODELLED) -include tests/simd_model.h -O1 -Werror -Wno-psabi -c -o $@.o $<
	$(COMPILE) -O2 -o $@ $@.o $(KERNEL_SOURCES) -lm

# For each test: its program, and what shows that it can run.
MODELLED_SETS := avx-vnni avx512-bf16
KERNEL_TESTS_X86 := $(SETS_x86_64:%=test-kernels-%)
KERNEL_TESTS_ARM := $(SETS_aarch64:%=test-kernels-%)
has = grep -qw $(1) /proc/cpuinfo

$(KERNEL_TESTS_X86): build/kernels/here
$(KERNEL_TESTS_X86): PROGRAM = build/kernels/here
test-kernels-plain:       CAN_RUN = $(call has,sse2)
test-kernels-avx2:        CAN_RUN = $(call has,avx2)
test-kernels-avx2-amd:    CAN_RUN = $(call has,avx2)
test-kernels-avx-vnni:    CAN_RUN = $(call has,avx_vnni)
test-kernels-avx512:      CAN_RUN = $(call has,avx512bw)
test-kernels-avx512-vnni: CAN_RUN = $(call has,avx512_vnni)
test-kernels-avx512-bf16: CAN_RUN = $(call has,avx512_bf16) && $(call has,avx512vbmi)

test-kernels-model-%: CAN_RUN = $(call has,avx2)
test-kernels-model-%: PROGRAM = build/kernels/$*

# They share one program, so they go in turn.
test-kernels-neon-dot: test-kernels-neon
test-kernels-neon-i8mm: test-kernels-neon-dot
$(KERNEL_TESTS_ARM): PROGRAM = build/kernels/arm
$(KERNEL_TESTS_ARM): CAN_RUN = command -v aarch64-linux-gnu-gcc && command -v qemu-aarch64
$(KERNEL_TESTS_ARM): EMULATOR = qemu-aarch64 -cpu max
$(KERNEL_TESTS_ARM): WHY_NOT = it needs gcc-aarch64-linux-gnu, libc6-dev-arm64-cross and qemu-user

test-kernels-%: FORCE
	@if ($(CAN_RUN)) > /dev/null 2>&1; then \
	    $(if $(filter %/here,$(PROGRAM)),true,$(MAKE) -s $(PROGRAM)) && echo "kernels, $*:" && \
	    PONDER_SIMD=$(*:model-%=%) $(EMULATOR) $(PROGRAM); \
	else echo "skip kernels, $*: $(or $(WHY_NOT),this CPU lacks the instructions)"; fi

test-kernels: $(KERNEL_TESTS_X86) $(KERNEL_TESTS_ARM) $(MODELLED_SETS:%=test-kernels-model-%)

bench: ponder
	$(PYTHON) tests/bench_peers.py $(BENCH)
