# SPDX-License-Identifier: GPL-2.0-or-later
# The project's verbs. Each does its own set-up; see docs/building.md.

export PATH := $(CURDIR)/build/venv/bin:$(PATH):/usr/sbin:/sbin

MESON = build/venv/bin/meson
PYTHON = build/venv/bin/python3
# Tests wait for about a third of their time, so it takes four workers to keep two cores busy.
WORKERS = -n 4 --dist worksteal

.PHONY: all demo test test-all test-quick test-long test-kvm test-core lint soak bench install uninstall deb guest-deb module-deb wheel clean setup lab
.NOTPARALLEL:

all: setup
	@ninja -C build/meson qemu

demo: lab
	@$(PYTHON) -m demo $(ARGS)

test: lint test-core lab
	@scripts/run-tests.sh 'not long and not thorough' $(WORKERS) $(ARGS)

test-all: lint test-core lab
	@scripts/run-tests.sh 'not long' $(WORKERS) $(ARGS)

test-quick: test-core lab
	@scripts/run-tests.sh quick $(WORKERS) $(ARGS)

test-long: lab
	@scripts/install-packages.sh long
	@$(MESON) test -C build/meson --print-errorlogs --timeout-multiplier=10 --test-args='-m slow'
	@scripts/run-tests.sh long $(ARGS)

test-kvm: lab
	@$(PYTHON) -m lab.hosts.kvm_suite $(ARGS)

test-core: setup
	@$(MESON) test -C build/meson --print-errorlogs

lint: all
	@scripts/lint.sh
	@$(PYTHON) scripts/check_layers.py
	@$(PYTHON) scripts/check_warnings.py

soak: lab
	@$(PYTHON) -m tests.soak $(ARGS)

bench: lab
	@scripts/install-packages.sh bench
	@$(PYTHON) -m benchmarks $(B) $(ARGS)

# Under sudo, what the user has built is installed as it is: root has another cache.
install: $(if $(and $(SUDO_USER),$(wildcard build/bin/specvm-qemu)),,all)
	@$(PYTHON) -B packaging/install.py

uninstall:
	@packaging/uninstall.sh

deb: all
	@packaging/build-deb.sh

guest-deb:
	@scripts/install-packages.sh guest
	@scripts/build-dkms-deb.sh guest-tools

module-deb:
	@scripts/install-packages.sh guest
	@scripts/build-dkms-deb.sh kvm-module

wheel: setup
	@$(PYTHON) -m pip wheel --quiet --no-deps --wheel-dir build/dist ./vmm-agent

clean:
	rm -rf build

setup:
	@scripts/install-packages.sh build
	@scripts/make-venv.sh
	@test -e build/meson/build.ninja || CC="$(CC)" $(MESON) setup build/meson

lab: all
	@scripts/install-packages.sh lab
	@scripts/install-packages.sh guest
	@$(PYTHON) -m compileall -q vmm-agent/src lab
