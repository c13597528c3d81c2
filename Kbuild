# SPDX-License-Identifier: GPL-2.0

obj-m := rdmastress.o

rdmastress-y := src/rdmastress.o
rdmastress-y += src/sys/core.o
rdmastress-y += src/sys/data.o
rdmastress-y += src/sys/driver.o
rdmastress-y += src/sys/entry.o
rdmastress-y += src/sys/inject.o
rdmastress-y += src/sys/module.o
rdmastress-y += src/sys/net.o
rdmastress-y += src/sys/rdma.o
rdmastress-y += src/sys/trace.o
rdmastress-y += src/sys/unwind.o

# From scripts/rust-metadata, for headers that have none.
ifdef RUST_METADATA
rustflags-remove-y += --target=$(objtree)/scripts/target.json
RUSTFLAGS_src/rdmastress.o += --target=$(RUST_METADATA)/target.json -L $(RUST_METADATA)
endif

# For src/sys/compat.rs.
ifeq ($(VERSION).$(PATCHLEVEL),7.2)
RUSTFLAGS_src/rdmastress.o += --cfg linux_7_2
endif

# A vendor's RDMA stack, whose headers hide the kernel's.
ifdef RDMA_DIR
LINUXINCLUDE := -I$(RDMA_DIR)/include -I$(RDMA_DIR)/include/uapi $(LINUXINCLUDE)
KBUILD_EXTRA_SYMBOLS += $(RDMA_DIR)/Module.symvers
endif

# KASAN's red zones make Rust's frames several times larger, which overflows the
# stack. Its other checks stay on.
RUSTFLAGS_KASAN := $(subst -asan-stack=1,-asan-stack=0,$(RUSTFLAGS_KASAN))

# The kernel's own bindings leave out the RDMA headers, and its bindgen rule is
# private to rust/. libclang does not know GCC's options, so it gets only those
# that decide what the headers declare.
bindgen-cflags = $(filter -I% -D% -std=% -nostdinc -fms-% -funsigned-char -fshort-wchar, \
			  $(NOSTDINC_FLAGS) $(LINUXINCLUDE) $(KBUILD_CPPFLAGS) $(KBUILD_CFLAGS)) \
		 $(addprefix -include $(srctree)/include/linux/, \
			     compiler-version.h kconfig.h compiler_types.h) \
		 --target=x86_64-linux-gnu -w -fno-builtin -Wp,-MMD,$(depfile) \
		 -D__BINDGEN__ -DMODULE -DKBUILD_MODNAME='"rdmastress"'

quiet_cmd_bindgen = BINDGEN $@
      cmd_bindgen = mkdir -p $(@D); $(BINDGEN) $< -o $@ \
		    $(shell grep -v '^\#' $(src)/src/sys/bindgen_parameters) -- $(bindgen-cflags)

$(obj)/src/sys/bindings_generated.rs: $(src)/src/sys/bindings.h \
		$(src)/src/sys/bindgen_parameters FORCE
	$(call if_changed_dep,bindgen)

targets += src/sys/bindings_generated.rs

$(obj)/src/rdmastress.o: $(obj)/src/sys/bindings_generated.rs

export RDMASTRESS_BINDINGS := $(abspath $(obj)/src/sys/bindings_generated.rs)
