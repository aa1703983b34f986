PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready
export PYTHONPATH := $(CURDIR):$(CURDIR)/tui

DEB_TOOLS := debhelper dpkg-dev fakeroot
REPO_TOOLS := apt-utils gnupg
HOST_TOOLS := iproute2 mmdebstrap systemd-container debian-archive-keyring lintian gcc libc6-dev git openssl

.PHONY: demo test lint bench soak deb apt-repo reference lock clean

demo: $(READY)
	@$(BIN)/python -m demo

test: lint
	@tools/need $(DEB_TOOLS) $(REPO_TOOLS) $(HOST_TOOLS) || echo "The system tests cannot run without them."
	$(BIN)/pytest --numprocesses 2 $(TESTS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(READY)
	@tools/need $(DEB_TOOLS) $(REPO_TOOLS) $(HOST_TOOLS)
	$(BIN)/python -m tests.bench $(PARTS)

soak: $(READY)
	@tools/need $(DEB_TOOLS) $(REPO_TOOLS) $(HOST_TOOLS)
	$(BIN)/python -m tests.soak $(or $(MINUTES),30)

# Built in a copy, because dpkg-buildpackage writes to the parent folder.
deb: $(READY) build/wheels/.ready
	@tools/need $(DEB_TOOLS)
	rm -rf build/deb dist/llamad_*.deb
	mkdir -p build/deb/llamad dist
	cp -r debian docs etc llamad requirements tools tui units ARCHITECTURE.md CHANGELOG.md README.md build/deb/llamad
	cd build/deb/llamad && PYTHON=$(CURDIR)/$(BIN)/python WHEELS=$(CURDIR)/build/wheels \
		dpkg-buildpackage --build=binary --no-sign --no-check-builddeps
	cp build/deb/llamad_*.deb dist

apt-repo: deb
	@tools/need $(REPO_TOOLS)
	tools/apt-repo

reference: $(READY)
	$(BIN)/python -m tools.reference

LOCK := uv pip compile --quiet --universal --python-version 3.11 --generate-hashes --no-header --no-annotate
# llamad downloads over plain HTTP, so the package goes without hf-xet.
lock:
	$(LOCK) pyproject.toml --no-emit-package hf-xet --output-file requirements/runtime.txt
	$(LOCK) pyproject.toml --group dev --constraint requirements/runtime.txt --output-file requirements/dev.txt

clean:
	rm -rf build dist $(VENV)

$(READY): requirements/dev.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "llamad needs Python 3.11 or later")'
	@$(PYTHON) -c 'import ensurepip' 2>/dev/null || tools/need python3-venv
	$(PYTHON) -m venv --clear $(VENV)
	$(BIN)/pip install --quiet --require-hashes --requirement $<
	@touch $@

build/wheels/.ready: requirements/runtime.txt | $(READY)
	rm -rf $(@D)
	$(BIN)/pip wheel --quiet --no-deps --require-hashes --no-build-isolation --requirement $< --wheel-dir $(@D)
	@! ls $(@D) | grep -Ev -e '-(none|abi3)-' -e ^pyyaml- || { echo "That wheel fits only one Python version."; exit 1; }
	@touch $@
