# The long soak: make soak [MODEL=hybrid] [FLAGS="--requests 5000"]. The Makefile includes this.

.PHONY: soak
soak: ponder | venv
	$(PYTHON) tests/soak.py '$(or $(MODEL),transformer)' $(FLAGS)
