# Failing allocations, under the sanitizers: see tests/test_shortage.py.
#
# make test-shortage       a seeded sample of them, as in `make test-all`
# make test-shortage-all   every one, but for the slowest sweeps, which take 200 to 500

.PHONY: test-shortage test-shortage-all

SHORTAGE_TRIES ?= 12

# It runs before the sanitizers are ready, and so is built without them.
build/shortage/faults.o: tests/shortage/faults.c tests/shortage/faults.h
	@mkdir -p $(@D)
	$(COMPILE) -O1 -g1 -fno-omit-frame-pointer -c -o $@ $<

build/shortage/ponder: build/sanitized/main.o
build/shortage/library: build/sanitized/tests/shortage/library.o
build/shortage/ponder build/shortage/library: build/shortage/faults.o $(SOURCES:%.c=build/sanitized/%.o)
	$(CC) $(SANITIZE) $(LDFLAGS) -Wl,--wrap=mmap,--wrap=munmap,--wrap=pthread_create -o $@ $^ $(LIBS)

test-shortage: build/shortage/ponder build/shortage/library | venv
	SHORTAGE_TRIES=$(SHORTAGE_TRIES) $(PYTHON) -m pytest -p no:cacheprovider tests/test_shortage.py $(FLAGS)

test-shortage-all:
	@$(MAKE) test-shortage SHORTAGE_TRIES=1000000 FLAGS='-s $(FLAGS)'
