# The proofs of cuda.cu, with and without a card.
#
# make emulated    build/ponder-emulated: the same program, with cuda.cu running on the CPU
# make gpu-kit     build/gpu-kit/: all that gpu-check needs, for a machine with only a driver
# make gpu-check   prove and time the kernels on a card (STEPS=...), and write build/gpu-report.txt

.PHONY: emulated gpu-kit gpu-check gpu-check-emulated test-cuda test-spills lint-cuda FORCE

ifeq ($(NVCC),)

test-cuda lint-cuda:
	@echo "skipped $@: no CUDA Toolkit (nvcc was not found)"

emulated gpu-kit gpu-check gpu-check-emulated:
	@echo "make $@ needs the CUDA Toolkit, and nvcc was not found" >&2; exit 1

else

# ---- On the emulator ----

# A distribution keeps the toolkit's headers among the system's. To name that folder would change the order of
# the search, which <cstdlib> depends on.
CUDA_INCLUDE   := $(addprefix -isystem ,$(filter-out /usr/include //include,$(CUDA_HOME)/include))
EMULATOR_FLAGS := -std=c++17 -I. $(CUDA_INCLUDE) -fno-strict-aliasing $(WARNINGS) -Wno-unknown-pragmas
AS_EMULATED    := -x c++ -include tests/cuda/emulator.h
KERNEL_TESTS   := cuda/test_operations cuda/test_models runner
CUDA_TESTS     := $(OBJECTS) $(KERNEL_TESTS:%=build/release/tests/%.o)
MEASURE_SOURCE := tests/cuda/measure.cu tests/cuda/rig.h load/model.h

build/emulated/emulator.o: tests/cuda/emulator.cc tests/cuda/emulator.h
	@mkdir -p $(@D)
	$(CXX) $(EMULATOR_FLAGS) -O2 -g -march=$(ARCH) -c -o $@ $<

build/emulated/%.o: %.cu $(CUDA_SOURCE) tests/cuda/emulator.h
	@mkdir -p $(@D)
	$(CXX) $(EMULATOR_FLAGS) $(AS_EMULATED) -O1 -c -o $@ $<

build/sanitized/%.o: %.cu $(CUDA_SOURCE) tests/cuda/emulator.h
	@mkdir -p $(@D)
	$(CXX) $(EMULATOR_FLAGS) $(AS_EMULATED) $(SANITIZE) -c -o $@ $<

# This folder has the programs of the kit, under the same names.
REHEARSAL := $(addprefix build/emulated/,ponder test measure compare client)

build/emulated/tests/cuda/measure.o: $(MEASURE_SOURCE)
build/ponder-emulated build/emulated/ponder: $(OBJECTS) build/release/main.o build/emulated/cuda.o
build/emulated/measure: $(OBJECTS) build/release/tests/cuda/rig.o build/emulated/tests/cuda/measure.o
build/emulated/compare: $(OBJECTS) build/release/tests/cuda/rig.o build/release/tests/cuda/compare.o build/emulated/cuda.o
build/emulated/client: $(OBJECTS) build/release/tests/cuda/rig.o build/release/tests/cuda/client.o
build/emulated/test: $(CUDA_TESTS) build/sanitized/tests/cuda/test_inside.o
build/emulated/test: LDFLAGS += $(SANITIZE)
build/ponder-emulated $(REHEARSAL): build/emulated/emulator.o
	$(CXX) $(LDFLAGS) -o $@ $^ $(LIBS)

emulated: build/ponder-emulated

# The kit's own script, which finds that its card is the emulator. It runs the kernel tests under sanitizers.
# Two cards of sm_120 have every feature, so no step of ponder's own is skipped.
gpu-check-emulated: $(REHEARSAL)
	cp tests/cuda/gpu_check.sh build/emulated/
	PONDER_EMULATOR_SM=120 REPORT=build/emulated/report.txt sh build/emulated/gpu_check.sh $(STEPS)

# With no card to run it, the kit is only built and moved. So its C is not optimized, and its tests of the kernels are
# compiled for one card. cuda.cu itself is still compiled for all. A later `make gpu-kit` makes the real thing.
test-cuda: KIT_CFLAGS = -O0
test-cuda: KIT_TEST_CODE = $(call code_for,80)
test-cuda: test-spills gpu-kit emulated gpu-check-emulated

build/lint/%.o: %.cu $(CUDA_SOURCE) tests/cuda/emulator.h .clang-tidy
	@mkdir -p $(@D)
	$(CXX) $(EMULATOR_FLAGS) $(AS_EMULATED) -Werror -c -o $@ $<
	$(TIDY) $< -- $(EMULATOR_FLAGS) $(AS_EMULATED) -Wcomma 2> /dev/null

build/lint/%.o: %.cc tests/cuda/emulator.h .clang-tidy
	@mkdir -p $(@D)
	$(CXX) $(EMULATOR_FLAGS) -Werror -c -o $@ $<
	$(TIDY) $< -- $(EMULATOR_FLAGS) -Wcomma 2> /dev/null

lint-cuda: build/lint/cuda.o $(patsubst %,build/lint/tests/cuda/%.o,emulator test_inside measure)
	clang-format --dry-run --Werror tests/cuda/*.cu

# ---- The kit ----
# Its objects are in build/portable, and owe nothing to ARCH, CFLAGS or CUDA_ARCH.

KIT_ARCH    ?= $(if $(filter x86_64,$(shell uname -m)),x86-64-v3,$(ARCH))
KIT_CARDS   ?= $(filter 80 86 89 90 120,$(CUDA_KNOWN))
KIT_NVCC     = $(NVCC) $(CUDA_FLAGS) $(call code_for,$(KIT_CARDS))
KIT_CFLAGS   = -O3
KIT_OBJECTS := $(SOURCES:%.c=build/portable/%.o)
KIT         := $(addprefix build/gpu-kit/,ponder test measure compare client)

build/portable/%: override ARCH := $(KIT_ARCH)
build/portable/%.o: %.c build/portable/choice
	@mkdir -p $(@D)
	$(COMPILE) $(KIT_CFLAGS) -MMD -c -o $@ $<
build/portable/api/page.o: $(PAGE)

build/portable/choice: FORCE
	@mkdir -p $(@D)
	@{ echo $(KIT_NVCC) $(KIT_TEST_CODE) $(KIT_CFLAGS); $(COMPILE) -dM -E -x c /dev/null | sort; } > $@.new; cmp -s $@.new $@ || mv $@.new $@

# nvcc is slow, so this one compilation also serves test-spills, which reads what it said.
build/portable/cuda.o: $(CUDA_SOURCE) build/portable/choice
	$(KIT_NVCC) -Xptxas -v -c -o $@ $< 2> $@.log || { grep -v '^ptxas info\|bytes stack frame' $@.log; $(NVCC_FAILED); }

# No card's code may draw a warning, or keep more than a few registers in memory. CUDA 12.8 spills three for sm_120.
test-spills: build/portable/cuda.o
	@awk '/Compiling entry/ { kernel = $$7 " for " $$9; kernels++ } \
	      /warning/ || (/bytes stack frame/ && $$1 > 16) { print kernel ": " $$0; faults++ } \
	      END { exit faults || !kernels }' $<.log

# A later card can run the PTX for sm_89, and so try kernels that its own code leaves out.
KIT_TEST_CODE = $(call code_for,$(KIT_CARDS)) -gencode arch=compute_89,code=compute_89
build/portable/kit.o: tests/cuda/kit.cu tests/cuda/test_inside.cu $(MEASURE_SOURCE) $(CUDA_SOURCE) build/portable/choice
	$(NVCC) $(CUDA_FLAGS) $(KIT_TEST_CODE) -lineinfo -Xfatbin -compress-all -c -o $@ $<

build/gpu-kit/ponder: build/portable/main.o build/portable/cuda.o
build/gpu-kit/test build/gpu-kit/measure: $(patsubst %,build/portable/tests/%.o,$(KERNEL_TESTS) cuda/rig) build/portable/kit.o
build/gpu-kit/measure: ENTRY := -Wl,--wrap=main
build/gpu-kit/compare: build/portable/tests/cuda/rig.o build/portable/tests/cuda/compare.o build/portable/cuda.o
build/gpu-kit/client: build/portable/tests/cuda/rig.o build/portable/tests/cuda/client.o

# The programs look for libraries in the lib/ beside them, before LD_LIBRARY_PATH and the system's folders.
$(KIT): $(KIT_OBJECTS)
	@mkdir -p $(@D)
	$(CC) -Wl,--disable-new-dtags,-rpath,'$$ORIGIN/lib' $(ENTRY) $(LDFLAGS) -o $@ $^ $(LIBS) $(CUDA_LIBS)

# lib/ gets every library that they name, but for the C and C++ runtimes.
gpu-kit: $(KIT)
	rm -rf build/gpu-kit/lib && mkdir build/gpu-kit/lib
	cp -L $$(ldd $(KIT) | awk '$$2 == "=>" && $$1 !~ /^lib(c|m|dl|rt|pthread|gcc_s|stdc\+\+)\.so/ { print $$3 }' | sort -u) \
	    build/gpu-kit/lib
	commit=$$(git describe --always --dirty --exclude='*' 2> /dev/null || echo $(VERSION)); \
	toolkit=$$($(NVCC) --version | sed -n 's/.*release \([0-9.]*\).*/\1/p'); \
	sed "s/^built=.*/built='$$commit by CUDA $$toolkit'/" tests/cuda/gpu_check.sh > build/gpu-kit/gpu_check.sh
	chmod +x build/gpu-kit/gpu_check.sh

gpu-check: gpu-kit
	PATH="$$PATH:$(CUDA_HOME)/bin" REPORT="$${REPORT:-$${OUT:-build}/gpu-report.txt}" build/gpu-kit/gpu_check.sh $(STEPS)

endif
