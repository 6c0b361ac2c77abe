// Sums and maxima over a sample's pixels, or over a pixel's channels. Both sides of a block are powers of two.

struct Args {
    A a;
    B b;
    Out out;
    float* index;
    // The samples and the pixels of each; over channels, every pixel counts as a sample.
    unsigned samples, pixels, channels;
};

// The values that a thread ends up with.
constexpr int KEPT = OVER_SPACE ? V : 1;

struct Partial {
    float value, place;

    DEVICE void take(float other, float at) {
        if constexpr (!MAXIMUM) value += other;
        else if (other > value || (other == value && at < place)) value = other, place = at;
    }
};

DEVICE void read(float (&values)[V], const Args& g, unsigned row, unsigned c) {
    A::Terms<V> a;
    g.a.prepare(a, c);
    g.a.read(values, a, row * g.channels + c);
    if constexpr (B::PRESENT) {
        B::Terms<V> b;
        float factors[V];
        g.b.prepare(b, c);
        g.b.read(factors, b, row * g.channels + c);
        EACH(i, V) values[i] *= factors[i];
    }
}

// Leaves the result with the first thread along the reduced side.
DEVICE void combine(Partial (&partial)[KEPT]) {
    __shared__ Partial shared[KEPT][THREADS];
    unsigned thread = threadIdx.y * blockDim.x + threadIdx.x, along = OVER_SPACE ? threadIdx.y : threadIdx.x;
    for (unsigned half = (OVER_SPACE ? blockDim.y : blockDim.x) / 2; half > 0; half /= 2) {
        if (along >= half && along < 2 * half) EACH(i, KEPT) shared[i][thread] = partial[i];
        __syncthreads();
        unsigned partner = thread + half * (OVER_SPACE ? blockDim.x : 1);
        if (along < half) EACH(i, KEPT) partial[i].take(shared[i][partner].value, shared[i][partner].place);
    }
    __syncthreads();
}

extern "C" __global__ void __launch_bounds__(THREADS) reduce(const Args g) {
    await_inputs();
    unsigned together = OVER_SPACE ? 1 : blockDim.y, c = (blockIdx.x * blockDim.x + threadIdx.x) * V;
    for (unsigned first = blockIdx.y * together; first < g.samples; first += gridDim.y * together) {
        unsigned sample = first + (OVER_SPACE ? 0 : threadIdx.y);
        bool inside = sample < g.samples && c < g.channels;
        Partial partial[KEPT];
        EACH(i, KEPT) partial[i] = {MAXIMUM ? __uint_as_float(0xff800000u) : 0.0f, 0.0f};
        float values[V];
        if (inside && OVER_SPACE) {
#pragma unroll 4
            for (unsigned pixel = threadIdx.y; pixel < g.pixels; pixel += blockDim.y) {
                read(values, g, sample * g.pixels + pixel, c);
                EACH(i, KEPT) partial[i].take(values[i], pixel);
            }
        } else if (inside) {
            for (unsigned channel = c; channel < g.channels; channel += blockDim.x * V) {
                read(values, g, sample, channel);
                EACH(i, V) partial[0].take(values[i], channel + i);
            }
        }
        combine(partial);
        if (!inside || (OVER_SPACE ? threadIdx.y : threadIdx.x) != 0) continue;

        unsigned at = OVER_SPACE ? sample * g.channels + c : sample;
        float results[KEPT], places[KEPT];
        EACH(i, KEPT) results[i] = partial[i].value, places[i] = partial[i].place;
        Out::Terms<KEPT> terms;
        Out::Raw<KEPT> raw;
        Out::Totals<KEPT> unused;
        g.out.prepare(terms, c);
        g.out.fetch(raw, at);
        g.out.finish(results, raw, terms, unused, at);
        if (g.index) store(g.index + at, places);
    }
}
