PYTHON ?= python3
BIN := .venv/bin
# TESTS may name some files or folders, as in: make test TESTS=tests/plants
QUICK := -q -n 2 --dist worksteal -m "not slow" $(TESTS)
DEMO := runs/demo-$(shell date +%Y%m%d-%H%M%S)
# The newest Python, and the newest that onnxruntime and EnvPool are built for.
NEWEST := 3.15
NEWEST_WITH_EXTRAS := 3.14

.PHONY: demo test test-slow test-lowest test-newest lint learning speed race scores process-control predictive guards gpu

# Trains the tutorial's water heater under its limits, judges it, and leaves a report under runs/.
demo: .venv/demo
	$(BIN)/tether train examples/heater.py:Heater --start-from examples/heater.py:thermostat --steps 3M \
		--cost "scorch=element>130" --limit scorch=never --limit energy=5 --out $(DEMO)
	$(BIN)/tether report $(DEMO)

test: .venv/dev
	$(BIN)/pytest $(QUICK)

test-slow: .venv/dev
	$(BIN)/pytest -q -n 2 --dist worksteal -m slow

# The quick tests on the lowest versions that pyproject.toml allows.
test-lowest: $(BIN)/uv
	$(BIN)/uv venv -q --clear -p $(BIN)/python .venv-lowest
	$(BIN)/uv pip install -q --compile-bytecode -p .venv-lowest --resolution lowest-direct -e ".[mujoco,envpool,onnx,fmu,video,test]"
	.venv-lowest/bin/pytest $(QUICK)

# The quick tests on the newest Python and JAX, and those that need an extra one Python back. Needs micromamba.
test-newest: $(BIN)/uv .venv-$(NEWEST)/bin/python .venv-$(NEWEST_WITH_EXTRAS)/bin/python
	$(BIN)/uv pip install -q --compile-bytecode -p .venv-$(NEWEST)/bin/python -U -e ".[mujoco,video,test]" onnx
	PYTHONPATH=.ci .venv-$(NEWEST)/bin/pytest $(QUICK) -p missing_extras
	$(BIN)/uv pip install -q --compile-bytecode -p .venv-$(NEWEST_WITH_EXTRAS)/bin/python -U -e ".[mujoco,envpool,onnx,video,test]"
	.venv-$(NEWEST_WITH_EXTRAS)/bin/pytest $(QUICK) -k "export or envpool"

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The learning checks on small tasks, run afresh.
learning: .venv/box2d
	$(BIN)/python -m benchmarks.scores --again default classic spaces tabular processes

# Every suite of scores; runs whose results are stored are skipped.
scores: .venv/plants
	$(BIN)/python -m benchmarks.scores

# Against tuned PIDs on process plants; runs whose results are stored are skipped.
process-control: .venv/plants
	$(BIN)/python -m benchmarks.process_control

# Against nonlinear MPC; runs whose results are stored are skipped.
predictive: .venv/plants
	$(BIN)/python -m benchmarks.predictive

# Guards, and searches for a breach; runs whose results are stored are skipped.
guards: .venv/plants
	$(BIN)/python -m benchmarks.guards

speed: .venv/dev
	$(BIN)/python -m benchmarks.speed

race: .venv/box2d
	$(BIN)/python -m benchmarks.race

# Needs an NVIDIA card.
gpu: .venv/dev
	$(BIN)/pip install -q -e ".[cuda]"
	$(BIN)/python -m benchmarks.gpu

$(BIN)/pip:
	$(PYTHON) -m venv .venv

$(BIN)/uv: | $(BIN)/pip
	$(BIN)/pip install -q uv

.venv-%/bin/python:
	micromamba create -q -y -p "$(CURDIR)/.venv-$*" --override-channels -c conda-forge python=$*

.venv/demo: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -q -e .
	touch $@

.venv/dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -q -e ".[dev]"
	touch $@

# For LunarLander, which only the benchmarks use.
.venv/box2d: .venv/dev
	$(BIN)/pip install -q "gymnasium[box2d]"
	touch $@

# The third-party plants of the score benchmark. pcgym would bring far more than it needs, and
# Safety-Gymnasium pins a Gymnasium and a MuJoCo that are years old.
.venv/plants: .venv/box2d
	$(BIN)/pip install -q gym-electric-motor==3.0.3 casadi diffrax do-mpc tqdm xmltodict pyyaml tclab==1.0.0
	$(BIN)/pip install -q --no-deps pcgym==0.1.8 safety-gymnasium==1.0.0
	touch $@
