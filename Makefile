# SPDX-License-Identifier: GPL-2.0
#
# Entry points for people. Kbuild describes the module itself.

KDIR ?= /lib/modules/$(shell uname -r)/build

# Objects go to build/: Kbuild refuses out-of-tree builds, such as the test
# machine's, from a source directory that holds any.
.PHONY: modules
modules:
	@test -e "$(KDIR)/rust/libkernel.rmeta" || { \
		echo "$(KDIR) cannot build Rust modules: it has no rust/libkernel.rmeta."; \
		echo "Set KDIR= to a kernel tree built with CONFIG_RUST=y,"; \
		echo "or run 'make demo' to try the module in a virtual machine."; \
		exit 1; } >&2
	$(MAKE) -C "$(KDIR)" M="$(CURDIR)" MO="$(CURDIR)/build" modules
	cp build/rdmastress.ko .

.PHONY: demo
demo:
	@scripts/vm -- 'echo 1 >/dev/rdmastress; status=$$?; cat /dev/rdmastress; exit $$status'

.PHONY: test
test:
	@selftests/run

.PHONY: test-full
test-full:
	@selftests/run --full

.PHONY: test-debug
test-debug:
	@selftests/run --debug

.PHONY: bench
bench:
	@selftests/run --bench

.PHONY: fuzz
fuzz:
	@scripts/fuzz

.PHONY: htmldocs
htmldocs:
	@scripts/manual

.PHONY: lint
lint:
	@scripts/lint

.PHONY: clean
clean:
	rm -rf build rdmastress.ko
	@bash -c '. scripts/lib.sh && echo "rm -rf $$output" && rm -rf "$$output"'

.PHONY: help
help:
	@echo 'make            build rdmastress.ko for the running kernel, or for KDIR='
	@echo 'make demo       boot a guest, run "echo 1 >/dev/rdmastress", print the report'
	@echo 'make test       run the host tests, and each detector in a guest'
	@echo 'make test-full  also the repetitions and every planted bug'
	@echo 'make test-debug run tests on a kernel with KASAN, lockdep and kmemleak'
	@echo 'make bench      run the benchmarks'
	@echo 'make fuzz       fuzz the parser, the report writers and the peer protocol'
	@echo 'make htmldocs   build the manual'
	@echo 'make lint       run rustfmt, Clippy, ShellCheck, Ruff, mypy and Sphinx'
	@echo 'make clean      remove what was built from this checkout'
	@echo
	@echo 'The targets from demo to lint set up what they need in a cache, and leave'
	@echo 'the running kernel alone. See Documentation/test-machine.rst.'
