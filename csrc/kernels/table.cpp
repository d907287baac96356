// Compiled once per instruction set, with FOREDRAFT_ISA as its name and namespace.
#include "attention.h"
#include "linear.h"
#include "recurrent.h"
#include "rowwise.h"
#include "weights.h"

#define FOREDRAFT_QUOTE(name) #name
#define FOREDRAFT_NAME(name) FOREDRAFT_QUOTE(name)

namespace foredraft::FOREDRAFT_ISA {

extern const Kernels kKernels = {
    .name = FOREDRAFT_NAME(FOREDRAFT_ISA),
    .panel_width = kPanel,
    .fixed16_is_faster = kFixed16IsFaster,
    .attention_tile = kFloatRows,
    .panel_bytes = panel_bytes,
    .pack_weights = pack_weights,
    .read_output = read_output,
    .packed_row_bytes = packed_row_bytes,
    .pack_row = pack_row,
    .copy_row = copy_row,
    .linear = linear,
    .store_kv = store_kv,
    .copy_kv = copy_kv,
    .attend = attend,
    .normalize = normalize,
    .panel_peaks = panel_peaks,
    .rotate = rotate,
    .scale = scale,
    .soft_cap = soft_cap,
    .activate = activate,
    .activate_clamped = activate_clamped,
    .convolve = convolve,
    .recur = recur,
};

}  // namespace foredraft::FOREDRAFT_ISA
