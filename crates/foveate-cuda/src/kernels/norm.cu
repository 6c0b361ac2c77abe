// A batch norm's work per channel, with a thread for each. `program.rs` in the engine has the formulas.

#if BACKWARD

struct Args {
    const float *total, *product, *mean, *inverse_deviation, *scale;
    float *gamma_gradient, *beta_gradient, *blend, *shift;
    unsigned channels;
    float share;
};

DEVICE void run(const Args& g, unsigned c) {
    float total = g.total[c], mean = g.mean[c], inverse = g.inverse_deviation[c], scale = g.scale[c];
    float gamma_gradient = fmaf(-mean, total, g.product[c]) * inverse;
    float blend = -scale * gamma_gradient * inverse * g.share;
    g.gamma_gradient[c] = gamma_gradient;
    g.beta_gradient[c] = total;
    g.blend[c] = blend;
    g.shift[c] = -scale * total * g.share - mean * blend;
}

#else

struct Args {
    // Without the batch's sums, the running statistics are used.
    const float *total, *squares, *gamma, *beta;
    float *running_mean, *running_variance, *mean, *inverse_deviation, *scale, *shift;
    unsigned channels;
    float count, epsilon, momentum;
};

DEVICE void run(const Args& g, unsigned c) {
    float mean = g.running_mean[c], variance = g.running_variance[c], gamma = g.gamma[c], beta = g.beta[c];
    if (g.total) {
        float old_mean = mean, old_variance = variance;
        double exact_mean = double(g.total[c]) / g.count;
        mean = exact_mean;
        variance = fmaxf(double(g.squares[c]) / g.count - exact_mean * exact_mean, 0.0f);
        float unbiased = variance * g.count / fmaxf(g.count - 1.0f, 1.0f);
        // A batch that overflowed f16 skips its update, and must not spoil the statistics either.
        if (isfinite(g.squares[c])) {
            g.running_mean[c] = old_mean + g.momentum * (mean - old_mean);
            g.running_variance[c] = old_variance + g.momentum * (unbiased - old_variance);
        }
    }
    float inverse = rsqrtf(variance + g.epsilon);
    g.mean[c] = mean;
    g.inverse_deviation[c] = inverse;
    g.scale[c] = gamma * inverse;
    g.shift[c] = beta - mean * gamma * inverse;
}

#endif

extern "C" __global__ void __launch_bounds__(THREADS) norm_vectors(const Args g) {
    await_inputs();
    unsigned c = blockIdx.x * THREADS + threadIdx.x;
    if (c < g.channels) run(g, c);
}
