// Number formats, and the engine's sources and sinks, which every kernel fuses in the same way.
//
// Reading is split in two, `fetch` and then the arithmetic, so that a thread has many loads in flight.
// `plan/call.rs` writes these structures field by field.

using f32 = float;
using u8 = unsigned char;
struct bf16 { unsigned short bits; };
struct f16 { unsigned short bits; };
// The type of a tensor that is not there.
struct absent { float unused; };

template <class A, class B> constexpr bool SAME = false;
template <class A> constexpr bool SAME<A, A> = true;
template <int BYTES> struct Word { using Type = unsigned; };
template <> struct Word<2> { using Type = unsigned short; };
template <> struct Word<1> { using Type = u8; };

// Adjacent values that move in one access.
template <class T, int V> struct alignas(sizeof(T) * V < 16 ? sizeof(T) * V : 16) Pack {
    typename Word<sizeof(T) * V>::Type words[(sizeof(T) * V + 3) / 4];

    DEVICE float operator[](int i) const {
        unsigned word = words[i * sizeof(T) / 4];
        if constexpr (SAME<T, bf16>) return __uint_as_float(i % 2 ? word & 0xffff0000u : word << 16);
        else if constexpr (SAME<T, f16>) return from_f16(word >> i % 2 * 16);
        else if constexpr (SAME<T, u8>) return word >> i % 4 * 8 & 255;
        else return __uint_as_float(word);
    }

    DEVICE static Pack of(const float (&values)[V]) {
        Pack pack = {};
        EACH(i, V) {
            float next = values[i + 1 < V ? i + 1 : i];
            if constexpr (SAME<T, u8>) pack.words[i / 4] |= (unsigned)values[i] << i % 4 * 8;
            else if constexpr (sizeof(T) == 4) pack.words[i] = __float_as_uint(values[i]);
            else if (i % 2) continue;
            else if constexpr (SAME<T, bf16>) pack.words[i / 2] = to_bf16_pair(values[i], next);
            else pack.words[i / 2] = to_f16_pair(values[i], next);
        }
        return pack;
    }
};

template <int V, class T> DEVICE Pack<T, V> load(const T* from) { return *(const Pack<T, V>*)from; }
template <int V, class T> DEVICE void store(T* to, const float (&values)[V]) {
    *(Pack<T, V>*)to = Pack<T, V>::of(values);
}

// Divides numbers below 2^31 by a multiplication.
struct Divisor {
    unsigned value, multiplier, shift;

    DEVICE unsigned divide(unsigned n) const { return (__umulhi(n, multiplier) + n) >> shift; }
    // Leaves the quotient in `n`, and gives the remainder.
    DEVICE int take(unsigned& n) const {
        unsigned whole = n;
        n = divide(whole);
        return whole - n * value;
    }
};

enum Act { IDENTITY, RELU, RELU6, LEAKY, SIGMOID, SILU };

DEVICE float sigmoid(float x) { return __fdividef(1.0f, 1.0f + __expf(-x)); }

template <Act ACT> DEVICE float activate(float x, float leak) {
    if constexpr (ACT == RELU) return fmaxf(x, 0.0f);
    else if constexpr (ACT == RELU6) return fminf(fmaxf(x, 0.0f), 6.0f);
    else if constexpr (ACT == LEAKY) return fmaxf(x, x * leak);
    else if constexpr (ACT == SIGMOID) return sigmoid(x);
    else if constexpr (ACT == SILU) return x * sigmoid(x);
    else return x;
}

// `value` times the function's slope at `x`.
template <Act ACT> DEVICE float times_slope(float value, float x, float leak) {
    if constexpr (ACT == RELU) return x > 0.0f ? value : 0.0f;
    else if constexpr (ACT == RELU6) return x > 0.0f && x < 6.0f ? value : 0.0f;
    else if constexpr (ACT == LEAKY) return x > 0.0f ? value : value * leak;
    else if constexpr (ACT == SIGMOID) return value * sigmoid(x) * (1.0f - sigmoid(x));
    else if constexpr (ACT == SILU) return value * sigmoid(x) * (1.0f + x * (1.0f - sigmoid(x)));
    else return value;
}

template <class T, bool SCALE = false, bool BLEND = false, bool SHIFT = false, Act ACT = IDENTITY> struct Source {
    const T *tensor, *blend;
    const float *scale, *blend_scale, *shift;
    float leak, unused;

    static constexpr bool PRESENT = !SAME<T, absent>;
    template <class U> static constexpr bool IS_PLAIN = SAME<T, U> && !SCALE && !BLEND && !SHIFT && ACT == IDENTITY;
    template <int V> struct Terms { Pack<float, V> scale, blend, shift; };
    template <int V> struct Raw { Pack<T, V> tensor, blend; };

    template <int V> DEVICE void prepare(Terms<V>& terms, unsigned channel) const {
        if constexpr (SCALE) terms.scale = load<V>(scale + channel);
        if constexpr (BLEND) terms.blend = load<V>(blend_scale + channel);
        if constexpr (SHIFT) terms.shift = load<V>(shift + channel);
    }

    template <int V> DEVICE void fetch(Raw<V>& raw, unsigned at) const {
        if constexpr (PRESENT) raw.tensor = load<V>(tensor + at);
        if constexpr (BLEND) raw.blend = load<V>(blend + at);
    }

    template <int V> DEVICE float linear(const Raw<V>& raw, const Terms<V>& terms, int i) const {
        float x = raw.tensor[i];
        if constexpr (SCALE && SHIFT) x = fmaf(x, terms.scale[i], terms.shift[i]);
        else if constexpr (SCALE) x *= terms.scale[i];
        else if constexpr (SHIFT) x += terms.shift[i];
        if constexpr (BLEND) x = fmaf(raw.blend[i], terms.blend[i], x);
        return x;
    }

    template <int V> DEVICE float value(const Raw<V>& raw, const Terms<V>& terms, int i) const {
        return activate<ACT>(linear(raw, terms, i), leak);
    }

    template <int V> DEVICE float masked(float value, const Raw<V>& raw, const Terms<V>& terms, int i) const {
        return times_slope<ACT>(value, linear(raw, terms, i), leak);
    }

    template <int V> DEVICE void read(float (&values)[V], const Terms<V>& terms, unsigned at) const {
        Raw<V> raw;
        fetch(raw, at);
        EACH(i, V) values[i] = value(raw, terms, i);
    }
};

// The threads of a block stand in rows of `lanes`, and each lane has its own adjacent channels.
struct Lanes {
    unsigned lanes, first_channel, channels;
};

// Adds up each of `N` arrays over the block's rows, and adds the results to the vectors `to(n)`.
// `scratch` holds `N * V` floats per thread.
template <int N, int V, class To> DEVICE void add_rows(const float (&values)[N][V], float* scratch, Lanes block, To to) {
    unsigned threads = blockDim.x * blockDim.y, thread = threadIdx.y * blockDim.x + threadIdx.x;
    unsigned width = block.lanes * V;
    __syncthreads();
    EACH(n, N) store(scratch + (n * threads + thread) * V, values[n]);
    __syncthreads();
    for (unsigned job = thread; job < N * width; job += threads) {
        unsigned n = job / width, column = job % width;
        float sum = 0.0f;
#pragma unroll 8
        for (unsigned at = column; at < threads * V; at += width) sum += scratch[n * threads * V + at];
        if (block.first_channel + column < block.channels) atomicAdd(to(n) + block.first_channel + column, sum);
    }
}

// What a sink sums besides its values.
enum Sums { NO_SUMS, TOTAL, SQUARES, PARTNERS, MASK_PARTNERS };

template <class T, bool SCALE, bool BIAS, Act ACT, Act THEN, Sums SUMS, class Add, class Mask, class With> struct Sink {
    Add add;
    Mask mask;
    With with;
    T* tensor;
    const float* bias;
    // These start at zero.
    float *total, *product;
    float scale, leak, then_leak, unused;

    static constexpr int SUM_COUNT = SUMS == NO_SUMS ? 0 : SUMS == TOTAL ? 1 : 2;
    template <int V> struct Terms {
        Pack<float, V> bias;
        typename Mask::template Terms<V> mask;
    };
    template <int V> struct Raw {
        typename Add::template Raw<V> add;
        typename Mask::template Raw<V> mask;
        typename With::template Raw<V> with;
    };
    template <int V> struct Totals { float sums[SUM_COUNT ? SUM_COUNT : 1][V]; };

    template <int V> DEVICE void prepare(Terms<V>& terms, unsigned channel) const {
        if constexpr (BIAS) terms.bias = load<V>(bias + channel);
        mask.prepare(terms.mask, channel);
    }

    template <int V> DEVICE void fetch(Raw<V>& raw, unsigned at) const {
        add.fetch(raw.add, at);
        mask.fetch(raw.mask, at);
        with.fetch(raw.with, at);
    }

    template <int V>
    DEVICE void finish(float (&values)[V], const Raw<V>& raw, const Terms<V>& terms, Totals<V>& totals, unsigned at) const {
        EACH(i, V) {
            float x = values[i];
            if constexpr (SCALE) x *= scale;
            if constexpr (BIAS) x += terms.bias[i];
            x = activate<ACT>(x, leak);
            if constexpr (Add::PRESENT) x += raw.add.tensor[i];
            x = activate<THEN>(x, then_leak);
            if constexpr (Mask::PRESENT) x = mask.masked(x, raw.mask, terms.mask, i);
            if constexpr (SUMS != NO_SUMS) totals.sums[0][i] += x;
            if constexpr (SUMS == SQUARES) totals.sums[1][i] += x * x;
            if constexpr (SUMS == PARTNERS) totals.sums[1][i] += x * raw.with.tensor[i];
            if constexpr (SUMS == MASK_PARTNERS) totals.sums[1][i] += x * raw.mask.tensor[i];
            values[i] = x;
        }
        if constexpr (!SAME<T, absent>) store(tensor + at, values);
    }

    // Every thread of the block calls this last.
    template <int V> DEVICE void flush(const Totals<V>& totals, float* scratch, Lanes block) const {
        if constexpr (SUMS != NO_SUMS) add_rows(totals.sums, scratch, block, [&](int n) { return n ? product : total; });
    }
};
