// The optimiser, in two launches of one grid: the gradient's norm, then the step. `update.rs` in the engine
// has the formulas.

enum Stage { MEASURE, SGD, ADAMW };

// A block's worth of one parameter.
struct alignas(16) Piece {
    unsigned offset, count;
    float rate, decays;
};

struct Args {
    const Piece* pieces;
    // The norm, and then each block's sum of squares.
    float* norm;
    float *weights, *gradients, *first, *second, *average;
    // The weights as dense convolutions read them.
    T* rounded;
    unsigned piece_count;
    float gradient_scale, rate, decay, clip, average_keep, beta1, beta2, epsilon, correction1, correction2;
};

constexpr int UNROLL = PIECE / THREADS;

DEVICE float block_sum(float value) {
    __shared__ float shared[THREADS];
    shared[threadIdx.x] = value;
    for (unsigned half = THREADS / 2; half > 0; half /= 2) {
        __syncthreads();
        if (threadIdx.x < half) shared[threadIdx.x] += shared[threadIdx.x + half];
    }
    __syncthreads();
    return shared[0];
}

DEVICE void measure(const Args& g) {
    float squares = 0.0f;
#pragma unroll 4
    for (unsigned index = blockIdx.x; index < g.piece_count; index += gridDim.x) {
        Piece piece = g.pieces[index];
        EACH(u, UNROLL) {
            unsigned i = u * THREADS + threadIdx.x;
            float gradient = piece.rate != 0.0f && i < piece.count ? g.gradients[piece.offset + i] * g.gradient_scale : 0.0f;
            squares += gradient * gradient;
        }
    }
    squares = block_sum(squares);
    if (threadIdx.x == 0) g.norm[1 + blockIdx.x] = squares;
}

DEVICE void move(const Args& g, Piece piece, float scale) {
    constexpr bool IS_ADAM = Stage(STAGE) == ADAMW;
    float rate = g.rate * piece.rate, decay = g.decay * piece.decays;
    float weights[UNROLL], gradients[UNROLL], first[UNROLL], second[UNROLL], average[UNROLL];
    EACH(u, UNROLL) {
        unsigned at = piece.offset + min(u * THREADS + threadIdx.x, piece.count - 1);
        weights[u] = g.weights[at], average[u] = g.average[at];
        if (piece.rate == 0.0f) continue;
        gradients[u] = g.gradients[at], first[u] = g.first[at];
        if constexpr (IS_ADAM) second[u] = g.second[at];
    }
    EACH(u, UNROLL) {
        if (u * THREADS + threadIdx.x >= piece.count) continue;
        unsigned at = piece.offset + u * THREADS + threadIdx.x;
        float weight[1] = {weights[u]};
        if (piece.rate != 0.0f) {
            float gradient = gradients[u] * scale;
            if constexpr (IS_ADAM) {
                float m = g.first[at] = g.beta1 * first[u] + (1.0f - g.beta1) * gradient;
                float v = g.second[at] = g.beta2 * second[u] + (1.0f - g.beta2) * gradient * gradient;
                weight[0] -= rate * (decay * weight[0] + m / g.correction1 / (sqrtf(v / g.correction2) + g.epsilon));
            } else {
                weight[0] -= rate * (g.first[at] = g.beta1 * first[u] + gradient + decay * weight[0]);
            }
            g.weights[at] = weight[0];
            if constexpr (!SAME<T, absent>) store(g.rounded + at, weight);
        }
        g.average[at] = average[u] + (1.0f - g.average_keep) * (weight[0] - average[u]);
    }
}

extern "C" __global__ void __launch_bounds__(THREADS) update(const Args g) {
    await_inputs();
    if constexpr (Stage(STAGE) == MEASURE) return measure(g);
    float squares = 0.0f;
    for (unsigned block = threadIdx.x; block < gridDim.x; block += THREADS) squares += g.norm[1 + block];
    float norm = sqrtf(block_sum(squares));
    if (blockIdx.x == 0 && threadIdx.x == 0) g.norm[0] = norm;
    if (!isfinite(norm)) return;
    float scale = g.gradient_scale * fminf(g.clip / norm, 1.0f);
    for (unsigned index = blockIdx.x; index < g.piece_count; index += gridDim.x) move(g, g.pieces[index], scale);
}
