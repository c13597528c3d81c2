# SPDX-License-Identifier: GPL-2.0
#
# Entry points for people. Kbuild describes the module itself.

KDIR ?= /lib/modules/$(shell uname -r)/build
PREFIX ?= /usr/local
DESTDIR ?= $(INSTALL_MOD_PATH)

.PHONY: all
all: modules
	@scripts/cargo-build --optional

.PHONY: modules
modules:
	+@scripts/kbuild "$(KDIR)"

.PHONY: program
program:
	@scripts/cargo-build

# Building as root would leave files that the user cannot replace.
rdmastress.ko: Kbuild $(shell find src -type f)
build/rdmastress: $(shell test -e tools/sources && find $$(cat tools/sources) -type f)
rdmastress.ko build/rdmastress:
	@echo "$@ is missing or out of date; run make first" >&2; exit 1

.NOTPARALLEL:

# The module is installed as it is, with any signature, for the kernel that it was built for.
release = $(or $(firstword $(shell /sbin/modinfo -F vermagic rdmastress.ko 2>/dev/null)),$(shell uname -r))
installed = "$(INSTALL_MOD_PATH)/lib/modules/$(release)/updates/rdmastress.ko"
depmod = /sbin/depmod -b "$(INSTALL_MOD_PATH)/" $(release)

installed_program = "$(DESTDIR)$(PREFIX)/bin/rdmastress"
installed_page = "$(DESTDIR)$(PREFIX)/share/man/man8/rdmastress.8"
installed_completion = "$(DESTDIR)$(PREFIX)/share/bash-completion/completions/rdmastress"

.PHONY: install
install: install-module $(if $(wildcard build/rdmastress),install-program)

.PHONY: install-program
install-program: build/rdmastress
	install -D $< $(installed_program)
	install -D -m 644 tools/rdmastress.8 $(installed_page)
	install -D -m 644 tools/rdmastress.bash $(installed_completion)

.PHONY: install-module
install-module: rdmastress.ko
ifneq ($(origin KDIR),file)
	@grep -qF '"$(release)"' $(KDIR)/include/generated/utsrelease.h || \
		{ echo "$< was built for $(release), not for $(KDIR); run make first" >&2; exit 1; }
endif
	install -D -m 644 $< $(installed)
	$(depmod)

.PHONY: uninstall
uninstall:
	rm -f $(installed) $(installed_program) $(installed_page) $(installed_completion)
	$(depmod)

.PHONY: deb
deb:
	@scripts/package/deb

.PHONY: demo
demo:
	@scripts/vm --no-program -- 'echo 1 >/dev/rdmastress; status=$$?; cat /dev/rdmastress; exit $$status'

.PHONY: test
test:
	@selftests/run

resume = $(if $(filter-out 0,$(AFRESH)),,--resume)

.PHONY: test-full
test-full:
	@selftests/run --full $(resume); status=$$?; \
		RDMASTRESS_KERNEL=7.2 selftests/run $(resume) && exit $$status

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
	@echo 'make            build the module and, if Cargo can, the program'
	@echo 'make modules    build rdmastress.ko for the running kernel, or for KDIR='
	@echo 'make program    build the rdmastress program, as build/rdmastress'
	@echo 'make install    install what was built; make uninstall removes it'
	@echo 'make deb        build Debian packages of the module, for DKMS, and the program'
	@echo 'make demo       boot a guest, run "echo 1 >/dev/rdmastress", print the report'
	@echo 'make test       run the host tests, and each detector in a guest'
	@echo 'make test-full  also the repetitions, every planted bug, and Linux 7.2;'
	@echo '                it resumes where it stopped, unless AFRESH=1'
	@echo 'make test-debug run tests on a kernel with KASAN, lockdep and kmemleak'
	@echo 'make bench      run the benchmarks'
	@echo 'make fuzz       fuzz the parser, the report writers and the peer protocol'
	@echo 'make htmldocs   build the manual'
	@echo 'make lint       run rustfmt, Clippy, ShellCheck, Ruff, mypy and Sphinx'
	@echo 'make clean      remove what was built from this checkout'
	@echo
	@echo 'The targets from demo to lint set up what they need in a cache, and leave'
	@echo 'the running kernel alone. See Documentation/test-machine.rst.'
