# make           builds the plug-in against the Open MPI that MPICC names
# make install   copies it into COMPONENTS, which Open MPI searches by default

MPICC ?= $(firstword $(shell command -v mpicc.openmpi) mpicc)
COMPONENTS ?= $(HOME)/.openmpi/components
BUILD ?= $(or $(CARGO_TARGET_DIR),../target)/release/openmpi
CFLAGS ?= -O2 -g
# The source tree of the same Open MPI, for the internal headers that it did not install.
OMPI_SOURCE ?=
# A libnearwire.a to use in place of one built here.
LIBRARY ?= $(shell ../scripts/build-c-library)/libnearwire.a

plugin = $(BUILD)/mca_pml_nearwire.so
# As system headers, Open MPI's own are exempt from the warnings. The internal ones are one level
# below mpi.h.
includes = $(foreach dir,$(shell $(MPICC) --showme:incdirs),-isystem $(dir) -isystem $(dir)/openmpi) \
	$(if $(OMPI_SOURCE),$(addprefix -idirafter $(OMPI_SOURCE),/ /opal/include /ompi/include /orte/include))
flags = -std=gnu11 -Wall -Wextra -Werror -I../include $(includes) \
	$(shell pkg-config --silence-errors --cflags pmix) \
	$(if $(filter x86_64%,$(shell $(MPICC) -dumpmachine)),-mcx16)
runtime = $(if $(findstring MPI 4.,$(shell $(MPICC) --showme:version)),-lopen-rte,\
	$(shell pkg-config --silence-errors --libs pmix || echo -lpmix))

# It takes seconds, and no timestamp shows that MPICC has changed, so it is always rebuilt.
.PHONY: plugin supported install uninstall
plugin: supported
	mkdir -p $(BUILD)
	$(MPICC) $(flags) $(CFLAGS) -flto=auto -fPIC -fno-plt -fvisibility=hidden -shared *.c $(LIBRARY) \
		-Wl,--exclude-libs,ALL,--gc-sections,-z,defs,-z,nodelete $(LDFLAGS) \
		-lopen-pal $(runtime) -lpthread -ldl -lm -o $(plugin)

supported:
	@$(MPICC) --showme:version 2>&1 | grep -q 'Open MPI' || \
		{ echo "MPICC=$(MPICC) is not Open MPI's compiler" >&2; exit 1; }
	@$(MPICC) $(flags) -include ompi.h -fsyntax-only -x c /dev/null

# Release 0.1 had a plug-in of another name.
install: plugin
	rm -f $(DESTDIR)$(COMPONENTS)/mca_mtl_nearwire.so
	install -D -t $(DESTDIR)$(COMPONENTS) $(plugin)

uninstall:
	rm -f $(DESTDIR)$(COMPONENTS)/$(notdir $(plugin))
