# The benchmark of --prefix-cache-dir. The Makefile includes this.

.PHONY: bench-archive
bench-archive: ponder | venv
	$(PYTHON) tests/bench_archive.py '$(or $(MODEL),$(THINKING_MODEL))' $(FLAGS)
