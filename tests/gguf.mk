# The seeded checkpoints again as GGUF files, for tests/test_model.c and as the fuzzer's first inputs.

build/gguf/made: build/fixtures/made tests/write_gguf.py tests/gguf_families.py
	rm -rf $(@D)
	$(PYTHON) tests/write_gguf.py $(@D)
	@touch $@

build/fuzz/corpus/gguf: build/gguf/made
	mkdir -p $@ && cp build/gguf/tiny/*.gguf $@

test-c: build/gguf/made
fuzz-gguf: build/fuzz/corpus/gguf
