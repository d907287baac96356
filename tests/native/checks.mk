# The stand-alone native test under the sanitizers, and on emulated processors.
.PHONY: sanitize test-arm test-emulated

ARM_CXX ?= aarch64-linux-gnu-g++

# $(call need,PROGRAM,DEBIAN_PACKAGE)
need = @command -v $(1) >/dev/null || { echo "$@ needs $(1); on Debian or Ubuntu, install $(2)" >&2; exit 1; }
# $(call build_self_test,FOLDER,CMAKE_OPTIONS)
build_self_test = cmake -S . -B build/$(1) --log-level=WARNING -DCMAKE_BUILD_TYPE=Release -DFOREDRAFT_SELF_TEST=ON $(2) \
	&& cmake --build build/$(1)

SANITIZED := -DCMAKE_CXX_FLAGS_RELEASE=-O1 -DFOREDRAFT_SANITIZE
ADDRESS_OPTIONS := $(SANITIZED)=address,undefined
THREAD_OPTIONS := $(SANITIZED)=thread
# Linked statically, so that qemu needs no Arm libraries.
ARM_OPTIONS := -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 -DCMAKE_CXX_COMPILER=$(ARM_CXX) \
	-DCMAKE_EXE_LINKER_FLAGS=-static
# Older sanitizers cannot place their shadow memory when addresses are widely randomised.
FIXED_ADDRESSES = $(shell setarch -R true 2>/dev/null && echo setarch -R)

sanitize:
	$(call need,cmake,cmake)
	$(call build_self_test,address,$(ADDRESS_OPTIONS))
	$(FIXED_ADDRESSES) build/address/self_test
	$(call build_self_test,thread,$(THREAD_OPTIONS))
	$(FIXED_ADDRESSES) build/thread/self_test

# Each run names the instruction set that must be chosen on that processor.
test-arm:
	$(call need,cmake,cmake)
	$(call need,$(ARM_CXX),g++-aarch64-linux-gnu)
	$(call need,qemu-aarch64,qemu-user)
	$(call build_self_test,arm,$(ARM_OPTIONS))
	qemu-aarch64 -cpu max build/arm/self_test neondot
	qemu-aarch64 -cpu cortex-a53 build/arm/self_test neon

test-emulated: test-arm
ifeq ($(shell uname -m),x86_64)
	$(call need,qemu-x86_64,qemu-user)
	$(call build_self_test,x86)
	qemu-x86_64 -cpu Nehalem build/x86/self_test portable
	qemu-x86_64 -cpu Haswell-noTSX,-pcid,-x2apic,-tsc-deadline,-invpcid build/x86/self_test avx2
endif
