/* ggml's matrix-vector product on one thread, without its graph: x to 8 bits, then a dot a row. */
#include <stddef.h>
#include <stdint.h>

typedef void from_float_function(const float *x, void *y, int64_t n);
typedef void vec_dot_function(int n, float *sum, size_t, const void *w, size_t, const void *x,
                              size_t, int n_rows);

void matvec(from_float_function *from_float, vec_dot_function *vec_dot, const float *x, void *room,
            const char *weights, int rows, int cols, int row_bytes, float *out) {
    from_float(x, room, cols);
    for (int r = 0; r < rows; r++)
        vec_dot(cols, out + r, 0, weights + (size_t)r * row_bytes, 0, room, 0, 1);
}
