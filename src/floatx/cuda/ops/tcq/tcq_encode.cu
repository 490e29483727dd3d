/* The trellis encoder, with the roundings that floatx/formats/trellis.h lays down.
 *
 * A warp encodes a group by itself, with no barrier across the block and no scratch in global
 * memory. Lane l owns survivors l and l + 32. The 2^k branches into either leave from the same 2^k
 * consecutive survivors, so a step is one or two wide loads from shared memory, arithmetic on
 * levels that never leave their registers, two stores and one __syncwarp.
 *
 *     JIT_BITS      k
 *     JIT_FLOAT64   the float64 option */
#include "ops/tcq/whiten.cuh"
#include "tiles/places.cuh"

/* ---- What differs between float32 and float64 ---- */

FX_INLINE void widen(vf32 x, vf32 &wide) { wide = x; }
FX_INLINE void widen(vf32 x, double &wide) { wide = ptx::to_f64(x.raw); }
FX_INLINE vf32 narrow(vf32 x) { return x; }
FX_INLINE vf32 narrow(double x) { return ptx::from_f64(x); }
FX_INLINE vf32 add_square(vf32 cost, vf32 error) { return fmadd(error, error, cost); }
FX_INLINE double add_square(double cost, double error) { return error * error + cost; }

/* Costs are never negative, so float32 ones order as their bits do. */
FX_INLINE vu32 cheaper(vu32 a, vu32 b) { return FX_MIN(a, b); }
FX_INLINE vf32 cheaper(vf32 a, vf32 b) { return as_f32(cheaper(as_u32(a), as_u32(b))); }
FX_INLINE double cheaper(double a, double b) { return FX_MIN(a, b); }
FX_INLINE bool differ(vf32 a, vf32 b) { return as_u32(a) != as_u32(b); }
FX_INLINE bool differ(double a, double b) { return a != b; }

template <typename T> FX_INLINE T widened(vf32 x) {
    T wide;
    widen(x, wide);
    return wide;
}

/* ---- The search ---- */

template <typename T, int K> struct __align__(16) search_room {
    static constexpr int STEPS_PER_WORD = K == 3 ? 4 : 8;

    T y[FX_TCQ_GROUP];
    T costs[2][FX_TCQ_SURVIVORS]; /* M_t for even and odd t */
    T squares[FX_TCQ_GROUP];      /* for `length` */
    /* A step takes 2k bits of a lane's word: the branches that won its two survivors. */
    uint32_t decisions[FX_TCQ_GROUP / STEPS_PER_WORD][FX_WARP];
};

/* Where a survivor's cost lies. With 3 bits, eight lanes load 256 bytes at once as two halves of
 * each 32. The first halves lie together, and so do the second, so that no bank is asked twice. */
template <int K> FX_INLINE uint32_t place_of(uint32_t survivor) {
    const uint32_t half = survivor / 4 % 2;
    return K == 2 ? survivor : half * 32 + (survivor / 8 + 4 * half) % 8 * 4 + survivor % 4;
}

template <typename T> struct winner {
    T cost;
    uint32_t branch; /* in the low k bits */
};

/* The least of 2^K costs, and the first branch that has it. A tree of minima gives the cost. Going
 * down again, each bit of the branch tells whether the left child lost. */
template <typename T, int K> FX_INLINE winner<T> cheapest(const T *costs) {
    if constexpr (K == 0) {
        return {costs[0], 0};
    } else {
        T pairs[1 << (K - 1)];
        FX_UNROLL
        for (int p = 0; p < 1 << (K - 1); p++) pairs[p] = cheaper(costs[2 * p], costs[2 * p + 1]);
        const winner<T> pair = cheapest<T, K - 1>(pairs);
        T left = costs[0];
        FX_UNROLL
        for (int p = 1; p < 1 << (K - 1); p++) left = pair.branch == p ? costs[2 * p] : left;
        return {pair.cost, 2 * pair.branch + differ(left, pair.cost)};
    }
}

/* Float32 costs from 2^-56 up to 2^8 span 2^29 bit patterns, which leaves room in a word for the
 * branch beneath them. One integer minimum then finds both, exactly, for two thirds of the work. */
enum : uint32_t { LEAST_NARROW_COST = (127 - 56) << 23 };

template <int K> FX_INLINE winner<vf32> cheapest_narrow(const vf32 *costs) {
    uint32_t least = ~0u;
    FX_UNROLL
    for (uint32_t p = 0; p < 1 << K; p++)
        least = cheaper(least, ((as_u32(costs[p]) - LEAST_NARROW_COST) << K) + p);
    return {as_f32((least >> K) + LEAST_NARROW_COST), least};
}

/* Whether all costs will be in that range. None is less than the least of the first step, and as y
 * has unit length, none exceeds 2 (1 + 128 C^2) for the largest level C. */
template <int K> FX_INLINE bool costs_are_narrow(vf32 first_y, const vf32 (&levels)[2][1 << K]) {
    bool is_narrow = true;
    FX_UNROLL
    for (int i = 0; i < 2 << K; i++) {
        const vf32 level = levels[i >> K][i % (1 << K)];
        is_narrow &= less(0x1p-28f, absolute(first_y - level)) & less(absolute(level), 0.9f);
    }
    return !__ballot_sync(FX_ALL_LANES, !is_narrow);
}

/* Fills room.decisions from room.y, and returns the survivor in which the best path ends. */
template <typename T, int K, typename Choose>
FX_INLINE uint32_t search_forward(search_room<T, K> &room, const T (&levels)[2][1 << K],
                                  Choose choose_branch) {
    constexpr int BRANCHES = 1 << K, STEPS = search_room<T, K>::STEPS_PER_WORD;
    const uint32_t lane = fx_lane();
    T costs[2];
#pragma unroll 1
    for (int word = 0; word < FX_TCQ_GROUP / STEPS; word++) {
        uint32_t decisions = 0;
        FX_UNROLL
        for (int step = 0; step < STEPS; step++) {
            const T y = room.y[word * STEPS + step];
            T before[BRANCHES], after[BRANCHES];
            FX_UNROLL
            for (int p = 0; p < BRANCHES; p++)
                before[p] =
                    room.costs[step % 2]
                              [place_of<K>(lane * BRANCHES % FX_TCQ_SURVIVORS + p / 4 * 4) + p % 4];
            FX_UNROLL
            for (int half = 0; half < 2; half++) {
                FX_UNROLL
                for (int p = 0; p < BRANCHES; p++)
                    after[p] = add_square(before[p], y - levels[half][p]);
                const winner<T> best = choose_branch(after);
                room.costs[1 - step % 2][place_of<K>(half * FX_WARP + lane)] = costs[half] =
                    best.cost;
                decisions = __funnelshift_r(decisions, best.branch, K);
            }
            if (step == STEPS - 1) room.decisions[word][lane] = decisions >> (32 - 2 * K * STEPS);
            __syncwarp();
        }
    }

    const T least =
        reduce(cheaper(costs[0], costs[1]), FX_WARP, [](T a, T b) { return cheaper(a, b); });
    const uint32_t low = __ballot_sync(FX_ALL_LANES, !differ(costs[0], least));
    const uint32_t high = __ballot_sync(FX_ALL_LANES, !differ(costs[1], least));
    return low ? __ffs(low) - 1 : __ffs(high) - 1 + FX_WARP;
}

template <typename T, int K>
FX_INLINE uint32_t search(search_room<T, K> &room, const float *codebook) {
    T levels[2][1 << K];
    FX_UNROLL
    for (int half = 0; half < 2; half++) {
        const uint32_t survivor = half * FX_WARP + fx_lane();
        FX_UNROLL
        for (int p = 0; p < 1 << K; p++)
            levels[half][p] = widened<T>(load_aligned<float>(codebook + (survivor << K) + p));
        room.costs[0][survivor] = T(0.0f);
    }
    __syncwarp();
    if constexpr (sizeof(T) == 4)
        if (costs_are_narrow<K>(room.y[0], levels))
            return search_forward(room, levels, [](const T *c) { return cheapest_narrow<K>(c); });
    return search_forward(room, levels, [](const T *c) { return cheapest<T, K>(c); });
}

/* Every lane walks the one path, shifting its branches into the string from the top down. Lane l
 * keeps the 32 bits that begin with s[4l]. */
template <typename T, int K>
FX_INLINE uint32_t walk_back(const search_room<T, K> &room, uint32_t survivor) {
    constexpr int STEPS = search_room<T, K>::STEPS_PER_WORD;
    uint32_t string = survivor, mine = 0;
#pragma unroll 2
    for (int owner = FX_WARP - 1; owner >= 0; owner--) {
        FX_UNROLL
        for (int t = 4 * owner + 3; t >= 4 * owner; t--) {
            const uint32_t word = room.decisions[t / STEPS][string % FX_WARP];
            const uint32_t field = 2 * (t % STEPS) + string / FX_WARP % 2;
            string = string << K | (word >> K * field) % (1 << K);
        }
        if (owner == fx_lane()) mine = string;
    }
    return mine;
}

/* Returns whether the group could be encoded. If not, its block decodes to NaN. There may be none.
 */
template <typename T, int K>
FX_INLINE bool encode_group(fx_quad x, const float *codebook, float alpha, uint8_t *block) {
    __shared__ search_room<T, K> rooms[FX_WARPS_PER_BLOCK];
    search_room<T, K> &room = rooms[fx_warp_in_block()];
    const uint32_t lane = fx_lane();

    quad_of<T> v;
    FOR_QUAD(j) v[j] = widened<T>(x[j]);
    const T n = whiten(v, room.squares);
    FOR_QUAD(j) room.y[4 * lane + j] = is_finite(n) ? v[j] : T(0.0f);
    const uint32_t string = walk_back(room, search(room, codebook));

    FOR_QUAD(j)
        v[j] = widened<T>(load_aligned<float>(codebook + (string >> K * j) % FX_TCQ_STATES(K)));
    const T m = length(v, room.squares);
    const vu32 d = to_f16(narrow(widened<T>(alpha) * (less(T(FX_TCQ_TINY), m) ? n / m : n)));
    const bool fits = is_finite(from_f16(d));
    if (!block) return fits;

    /* Eight steps make K whole bytes. The last of them are followed by the path's end. */
    uint8_t *bytes = block + FX_TCQ_STRING + lane / 2 * K;
    if (lane % 2 == 0)
        for (int i = 0; i < K; i++) bytes[i] = (uint8_t)(string >> 8 * i);
    if (lane == FX_WARP - 2) bytes[K] = (uint8_t)(string >> 8 * K), bytes[K + 1] = 0;
    if (lane < 2) block[lane] = (uint8_t)((fits ? d : 0x7E00) >> 8 * lane);
    return fits;
}

FX_KERNEL tcq_encode(FX_ARGUMENT fx_tensor x, FX_ARGUMENT fx_tensor out, const float *codebook,
                     float alpha, FX_ARGUMENT fx_places places) {
    const fx_group group = group_of_warp(x);
    if (group.row >= (uint64_t)x.rows) return;
    const fx_destination destination = fx_destination_of(places, group.row);
    uint8_t *block = nullptr;
    if (destination.is_written)
        block = (uint8_t *)fx_locate_row(&out, destination.row).data +
                group.in_row * FX_TCQ_BYTES(JIT_BITS);

    const fx_quad v = read_group(x, group);
    bool fits;
    if (JIT_FLOAT64)
        fits = JIT_BITS == 3 ? encode_group<double, 3>(v, codebook, alpha, block)
                             : encode_group<double, 2>(v, codebook, alpha, block);
    else
        fits = JIT_BITS == 3 ? encode_group<vf32, 3>(v, codebook, alpha, block)
                             : encode_group<vf32, 2>(v, codebook, alpha, block);
    if (!fits) fx_report_fault(places.fault, group.number * FX_TCQ_GROUP);
}
