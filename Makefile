PYTHON ?= python3
BIN := .venv/bin
CPU_TORCH := torch==2.13.0+cpu
# Stubs from an old generator load on old and new gRPC alike. That generator pins an old protobuf,
# so it has a virtual environment of its own.
STUB_GENERATOR := grpcio-tools==1.66.2
TOOLS := guidellm==0.8.1 'lm-eval[api,hf]==0.4.13'
AGENTS := openai-agents==0.30.0 langchain==1.7.1 langchain-openai==1.8.11 langchain-anthropic==1.9.3
WRITERS := auto-round==0.16.1 compressed-tensors==0.21.0 nvidia-modelopt==0.49.0
SITE_PACKAGES := import sysconfig; print(sysconfig.get_path("purelib"))
BASELINE := protos/released.binpb
PROTOS := $(wildcard protos/kvrelay/v1/*.proto)
PROTOC = .venv/stubs/bin/python -m grpc_tools.protoc -Iprotos \
	--python_out=$(1) --pyi_out=$(1) --grpc_python_out=$(1) $(PROTOS)
# With two workers on few cores, a spinning OpenMP thread would keep its partner from running.
PARALLEL_PYTEST := OMP_WAIT_POLICY=passive $(BIN)/pytest -n 2
OTHER_SUITES := gpu or slow or triton or tensor_parallel or weights or endurance or languages \
	or tools or formats
# Runs a test in network and mount namespaces of its own, so that the machine's are not touched.
define ISOLATED
	@command -v ip >/dev/null || { echo 'make $@ needs Linux, with ip from iproute2.'; exit 1; }
	unshare --net --mount $$([ "$$(id -u)" = 0 ] || echo --map-root-user) $(BIN)/pytest -s $(1)
endef

.PHONY: install demo test test-slow test-triton test-tensor-parallel test-models test-languages \
	test-tools test-formats test-kubernetes test-ray chaos soak lint stubs baseline bench gpu-check

install: .venv/installed

.venv/torch:
	$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "kvrelay needs Python 3.11+")'
	$(PYTHON) -m venv .venv
	if [ "$$(uname)" = Linux ] && ! nvidia-smi -L >/dev/null 2>&1; then \
		$(BIN)/pip install -q '$(CPU_TORCH)' 2>/dev/null || \
		$(BIN)/pip install -q '$(CPU_TORCH)' --index-url https://download.pytorch.org/whl/cpu; \
	fi
	touch $@

.venv/installed: .venv/torch pyproject.toml setup.py $(shell find engine/kernels/cpu/csrc kv_transfer/ucx/csrc)
	@echo 'Installing kvrelay and building its kernels; the log is .venv/install.log'
	@$(BIN)/pip install -e '.[dev]' >.venv/install.log 2>&1 || { tail -40 .venv/install.log; exit 1; }
	touch $@

.venv/stubs/installed: .venv/torch
	$(PYTHON) -m venv .venv/stubs
	.venv/stubs/bin/pip install -q '$(STUB_GENERATOR)' 'setuptools<80'
	touch $@

# Outside tools borrow torch and transformers from the main environment, without changing it.
.venv/tools/installed: PACKAGES := $(TOOLS)
.venv/agents/installed: PACKAGES := $(AGENTS)
.venv/writers/installed: PACKAGES := $(WRITERS)
.venv/tools/installed .venv/agents/installed .venv/writers/installed: | .venv/installed
	$(PYTHON) -m venv $(@D)
	$(BIN)/python -c '$(SITE_PACKAGES)' >"$$($(@D)/bin/python -c '$(SITE_PACKAGES)')/main.pth"
	$(@D)/bin/pip install -q $(PACKAGES) "$$($(BIN)/pip list --format=freeze | grep '^torch==')"
	touch $@

demo: install
	$(BIN)/python examples/demo.py

test: install
	$(PARALLEL_PYTEST) --dist loadfile -m 'not ($(OTHER_SUITES))'

test-slow: install
	$(PARALLEL_PYTEST) --dist loadgroup -m slow

test-triton: install
	$(PARALLEL_PYTEST) -m triton

test-tensor-parallel: install
	$(BIN)/pytest -m tensor_parallel

test-models: install
	$(PARALLEL_PYTEST) --dist loadfile -m weights

test-languages: install
	$(BIN)/pytest tests/e2e/test_languages.py

test-tools: install .venv/tools/installed .venv/agents/installed
	$(BIN)/pytest -s -m tools

test-formats: install .venv/writers/installed
	$(BIN)/pytest -m formats

test-ray: install
	$(BIN)/pip install -q 'ray>=2.50'
	$(call ISOLATED,tests/endurance/test_ray.py)

chaos: install
	$(call ISOLATED,tests/endurance/test_chaos.py)

test-kubernetes: install
	$(call ISOLATED,tests/endurance/test_kubernetes.py)

soak: install
	$(BIN)/pytest -s tests/endurance/test_soak.py

lint: install .venv/stubs/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/hadolint deploy/Dockerfile.*
	$(BIN)/buf lint protos
	$(BIN)/buf format --diff --exit-code protos
	$(BIN)/buf breaking protos --against $(BASELINE)
	rm -rf build/stubs && mkdir -p build/stubs
	$(call PROTOC,build/stubs)
	diff -r -x __init__.py -x __pycache__ build/stubs/kvrelay/v1 kvrelay/v1 || \
		{ echo 'The stubs are out of date: run make stubs.'; exit 1; }

stubs: .venv/stubs/installed
	$(call PROTOC,.)

# Run at a release: `make lint` and `make test` then fail on a change that would break its users.
baseline: install
	$(BIN)/buf build protos --exclude-source-info -o $(BASELINE)
	$(BIN)/python -m tests.release.record

# make bench LLAMA_SERVER=path/to/llama-server GGUF='f16.gguf 8=q8_0.gguf 4=q4_0.gguf' \
#     OPENVINO='8=http://127.0.0.1:8001' VLLM=path/to/vllm FLAGS='--scale 0.5'
bench: install
	for name in decisions kernels accuracy memory transfer relay step-rate step-cpu overload \
		pauses features http-overhead adapters reuse speculation weights; do \
		$(BIN)/python -m benchmarks $$name || exit; \
	done
	$(BIN)/python -m benchmarks serving $(addprefix --llama-server=,$(LLAMA_SERVER)) \
		$(addprefix --gguf=,$(GGUF)) $(addprefix --openvino=,$(OPENVINO)) \
		$(addprefix --vllm=,$(VLLM)) $(FLAGS)

# Installs nothing, so that it also runs on an offline machine that has the dev dependencies.
GPU_PYTHON = $(if $(wildcard .venv/installed),$(BIN)/python,$(PYTHON))
gpu-check:
	@nvidia-smi -L >/dev/null 2>&1 || { echo 'gpu-check needs an NVIDIA GPU, and found none.'; exit 1; }
	$(GPU_PYTHON) -m pytest -n 6 --timeout 600 -m gpu tests/gpu
	$(GPU_PYTHON) -m benchmarks.gpu
