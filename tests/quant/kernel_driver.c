/* Runs the kernels without Python: `kernel_driver LEVEL ROWS WIDTH` reads the floats of the rows and then a row of
 * importance. For each format that suits the width, it writes the bytes and the two sums that compare them with the
 * rows, without importance and with it; for a float format, also a multiple and the rows' squares.
 * Every buffer has its exact size, so that a sanitizer sees any step beyond. */
#include <stdio.h>
#include <stdlib.h>

#include "kernels.h"

static void *read_floats(size_t count) {
    void *floats = malloc(4 * count);
    if (fread(floats, 4, count, stdin) != count) exit(1);
    return floats;
}

int main(int argc, char **argv) {
    if (argc != 4) return 1;
    const int level = atoi(argv[1]);
    const size_t width = (size_t)atoi(argv[3]), count = (size_t)atoi(argv[2]) * width;
    void *rows = read_floats(count), *weights = read_floats(width);
    for (int format = F16; format < FORMATS; format++) {
        if (width % FORMAT[format].values) continue;
        uint8_t *out = calloc(bytes_of(format, count), 1);
        double sums[2];
        for (size_t columns = 0; columns <= width; columns += width) {
            convert(level, rows, F32, out, format, count, (Importance){weights, columns});
            compare(level, rows, F32, out, format, count, sums);
            fwrite(out, 1, bytes_of(format, count), stdout);
            fwrite(sums, 1, sizeof sums, stdout);
        }
        if (format < Q8_0) convert(level, out, format, NULL, format, count, (Importance){NULL, 0});
        if (format < Q8_0) {
            void *scaled = malloc(2 * count), *squares = malloc(8 * (count / width));
            multiply(level, out, format, 0.25f, scaled, BF16, count);
            weighted_squares(level, out, format, (Importance){weights, width}, count / width, squares);
            fwrite(scaled, 2, count, stdout);
            fwrite(squares, 8, count / width, stdout);
            free(scaled);
            free(squares);
        }
        free(out);
    }
    free(rows);
    free(weights);
    return 0;
}
