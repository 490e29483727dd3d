/* The part of the lane vocabulary (scalar.h) that is the same at every width. */
#ifndef FLOATX_LANE_COMMON_H
#define FLOATX_LANE_COMMON_H

#define FX_QUIET_NAN 0x7FC00000u

FX_INLINE vf32 load_f32(const void *p) { return as_f32(load_u32(p)); }
FX_INLINE vf32 load_bf16(const void *p) { return as_f32(load_u16(p) << 16); }
FX_INLINE void store_f32(void *p, vf32 x) { store_u32(p, as_u32(x)); }
FX_INLINE vf32 absolute(vf32 x) { return as_f32(as_u32(x) & 0x7FFFFFFF); }

FX_INLINE vu32 choose_u32(vmask mask, vu32 yes, vu32 no) {
    return as_u32(choose(mask, as_f32(yes), as_f32(no)));
}
FX_INLINE vf32 nan_where(vmask mask, vf32 x) {
    return choose(mask, as_f32(splat_u32(FX_QUIET_NAN)), x);
}

#endif
