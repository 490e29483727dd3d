/* The form that every GGUF block unpacks to, and every other format with FX_INTEGER_LEVELS:
 *
 *     value = scale * (level + lift) + offset
 *
 * The levels are four int8 in one lane. Scale, lift and offset hold for 16 values or more. */
#ifndef FLOATX_UNPACKED_H
#define FLOATX_UNPACKED_H

/* What a level stands for. */
typedef enum {
    FX_INTEGER,
    FX_INTEGER_OR_MINUS_ZERO, /* -128 is -0.0 */
    FX_IQ6_CUBIC,
} fx_curve;

typedef struct {
    vu32 levels;
    vf32 scale, lift, offset;
    /* Constants of the format. */
    bool is_signed, has_lift, has_offset;
    fx_curve curve;
} fx_unpacked;

FX_INLINE fx_unpacked signed_levels(vf32 scale, vu32 levels) {
    const fx_unpacked u = {levels, scale, splat(0), splat(0), true, false, false, FX_INTEGER};
    return u;
}

/* Levels from 0 to 127, and in a GGUF type to 63. */
FX_INLINE fx_unpacked unsigned_levels(vf32 scale, vu32 levels) {
    fx_unpacked u = signed_levels(scale, levels);
    u.is_signed = false;
    return u;
}

FX_INLINE fx_unpacked lifted(fx_unpacked u, vf32 lift) {
    u.lift = lift, u.has_lift = true;
    return u;
}

FX_INLINE fx_unpacked with_offset(fx_unpacked u, vf32 offset) {
    u.offset = offset, u.has_offset = true;
    return u;
}

FX_INLINE fx_unpacked on_curve(fx_unpacked u, fx_curve curve) {
    u.curve = curve;
    return u;
}

/* Levels stored as level + `zero`. */
FX_INLINE fx_unpacked centred(vf32 scale, vu32 levels, int zero) {
    return lifted(unsigned_levels(scale, levels), splat((float)-zero));
}

/* Unsigned codes of `bits` bits, each in a byte. */
FX_INLINE fx_unpacked code_levels(vu32 quad, int bits) {
    if (bits < 8) return unsigned_levels(splat(1), quad);
    return lifted(signed_levels(splat(1), quad ^ 0x80808080), splat(128));
}

/* The same levels, for (value - zero) * scale + bias. `u` has no offset. */
FX_INLINE fx_unpacked rescaled(fx_unpacked u, vf32 scale, vf32 zero, vf32 bias) {
    const vf32 offset = (u.scale * u.lift - zero) * scale + bias;
    u.scale = u.scale * scale, u.lift = splat(0), u.has_lift = false;
    return with_offset(u, offset);
}

/* What scale * level falls short of the value by. No format has both a lift and an offset. */
FX_INLINE vf32 whole_offset(fx_unpacked u) { return u.has_lift ? u.scale * u.lift : u.offset; }

/* The levels as an integer dot product takes them. -128 is the one byte that is negative both
 * before and after negation. */
FX_INLINE vu32 integer_levels(vu32 levels, fx_curve curve) {
    if (curve != FX_INTEGER_OR_MINUS_ZERO) return levels;
    return levels ^ (levels & negate_bytes(levels) & 0x80808080);
}

/* Field arithmetic wraps below zero; this reads the result as signed. */
FX_INLINE vf32 number(vu32 x) { return to_f32((vi32)x); }

/* One level, sign-extended, with the scale, lift and offset of `u`. Products with an offset are
 * exact, so fusing the addition changes nothing. */
FX_INLINE vf32 unpacked_value(fx_unpacked u, vi32 level) {
    vf32 x = to_f32(level);
    if (u.curve == FX_INTEGER_OR_MINUS_ZERO)
        x = choose(equal_u32((vu32)level, splat_u32((uint32_t)-128)), splat(-0.0f), x);
    if (u.curve == FX_IQ6_CUBIC)
        x = splat(-127.0f) + x * (splat(6.2568f) + x * (splat(-0.11218f) + x * splat(0.0011972f)));
    if (u.has_lift) x = x + u.lift;
    return u.has_offset ? fmadd(u.scale, x, u.offset) : u.scale * x;
}

#endif
