/* Resize, flip, colour and convert RGBX pixels in one call, to the same bytes as Pillow.

   Sizes are checked in render() before anything is computed. There is no global state. */
#include <Python.h>
#include <math.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#if defined(__x86_64__) && defined(__GNUC__)
#include <immintrin.h>
#define AVX2 __attribute__((target("avx2")))
#define INLINE static inline __attribute__((always_inline))
#else
#define INLINE static inline
#endif

enum { BILINEAR = 2, BICUBIC = 3 }; /* Pillow's numbers */
enum { BRIGHTNESS, CONTRAST, SATURATION };
enum { BITS = 22, SPLIT = 11, LONGEST = 1 << 16, MOST_COLOURS = 16 };

/* `size` pixels are scaled to `scaled`, of which `count` are kept from `start`. */
typedef struct { int size, scaled, start, count; } Axis;
typedef struct { uint8_t *data; size_t stride; int width, height; } Plane;
/* Each output has `taps` weights from `first`. `halves` has them as pairs of 16-bit numbers: the
   high parts of two weights, and then their low parts. */
typedef struct { int taps, *first; int32_t *weights; int16_t *halves; } Kernel;
typedef struct { int kind; float factor; } Colour;

INLINE int clamp(int value, int low, int high) {
    return value < low ? low : value > high ? high : value;
}

static double weight_at(int filter, double x) {
    x = fabs(x);
    if (filter == BILINEAR) return x < 1 ? 1 - x : 0;
    return x < 1 ? (1.5 * x - 2.5) * x * x + 1 : x < 2 ? (((x - 5) * x + 8) * x - 4) * -0.5 : 0;
}

static void reach_of(int filter, Axis axis, int output, int *from, int *to) {
    double scale = (double)axis.size / axis.scaled, centre = (output + 0.5) * scale;
    double support = (filter == BILINEAR ? 1 : 2) * (scale < 1 ? 1 : scale);
    *from = clamp((int)(centre - support + 0.5), 0, axis.size);
    *to = clamp((int)(centre + support + 0.5), 0, axis.size);
}

/* The source pixels that the kept ones are made of. */
static void span_of(int filter, Axis axis, int *from, int *length) {
    int to = axis.start + axis.count, unused;
    *from = axis.start;
    if (axis.size != axis.scaled) {
        reach_of(filter, axis, axis.start, from, &unused);
        reach_of(filter, axis, axis.start + axis.count - 1, &unused, &to);
    }
    *length = to - *from;
}

/* Windows have one length, which is even if the span allows it, and none leaves the span. There
   are weights for a multiple of four outputs. The caller frees `first`. */
static int make_kernel(int filter, Axis axis, Kernel *kernel) {
    int origin, length, from, to, taps = 1;
    span_of(filter, axis, &origin, &length);
    for (int o = 0; o < axis.count; o++) {
        reach_of(filter, axis, axis.start + o, &from, &to);
        if (to - from > taps) taps = to - from;
    }
    taps += taps % 2 && taps < length;
    size_t outputs = ((size_t)axis.count + 3) / 4 * 4, all = outputs * taps;
    if (!(kernel->first = calloc(outputs + 2 * all + 2 * (size_t)taps, 4))) return 0;
    double *exact = (double *)(kernel->first + outputs + 2 * all);
    kernel->taps = taps;
    kernel->weights = (int32_t *)kernel->first + outputs;
    kernel->halves = (int16_t *)(kernel->weights + all);
    double scale = (double)axis.size / axis.scaled, step = 1 / (scale < 1 ? 1 : scale);
    for (int o = 0; o < axis.count; o++) {
        double centre = (axis.start + o + 0.5) * scale, sum = 0;
        reach_of(filter, axis, axis.start + o, &from, &to);
        for (int i = 0; i < to - from; i++)
            sum += exact[i] = weight_at(filter, (i + from - centre + 0.5) * step);
        kernel->first[o] = clamp(from - origin, 0, length - taps);
        size_t at = (size_t)o * taps + (from - origin - kernel->first[o]);
        for (int i = 0; i < to - from; i++) {
            double share = sum != 0 ? exact[i] / sum : exact[i];
            kernel->weights[at + i] = (int32_t)((share < 0 ? -0.5 : 0.5) + share * (1 << BITS));
        }
    }
    for (size_t i = 0; i < all && taps % 2 == 0; i++) {
        kernel->halves[i / 2 * 4 + i % 2] = (int16_t)(kernel->weights[i] >> SPLIT);
        kernel->halves[i / 2 * 4 + i % 2 + 2] = (int16_t)(kernel->weights[i] & ((1 << SPLIT) - 1));
    }
    return 1;
}

static void across(Plane in, Plane out, Kernel kernel) {
    for (int y = 0; y < out.height; y++)
        for (int x = 0; x < out.width; x++) {
            const uint8_t *from = in.data + y * in.stride + kernel.first[x] * 4;
            const int32_t *weights = kernel.weights + (size_t)x * kernel.taps;
            int32_t sums[4] = {1 << (BITS - 1), 1 << (BITS - 1), 1 << (BITS - 1), 1 << (BITS - 1)};
            for (int i = 0; i < kernel.taps; i++)
                for (int c = 0; c < 4; c++) sums[c] += from[i * 4 + c] * weights[i];
            for (int c = 0; c < 4; c++)
                out.data[y * out.stride + x * 4 + c] = (uint8_t)clamp(sums[c] >> BITS, 0, 255);
        }
}

static void down(Plane in, Plane out, Kernel kernel) {
    enum { BLOCK = 256 };
    for (int y = 0; y < out.height; y++)
        for (int x = 0; x < out.width * 4; x += BLOCK) {
            int32_t sums[BLOCK], count = clamp(out.width * 4 - x, 0, BLOCK);
            for (int n = 0; n < count; n++) sums[n] = 1 << (BITS - 1);
            for (int i = 0; i < kernel.taps; i++) {
                const uint8_t *from = in.data + (kernel.first[y] + i) * in.stride + x;
                int32_t weight = kernel.weights[(size_t)y * kernel.taps + i];
                for (int n = 0; n < count; n++) sums[n] += from[n] * weight;
            }
            for (int n = 0; n < count; n++)
                out.data[y * out.stride + x + n] = (uint8_t)clamp(sums[n] >> BITS, 0, 255);
        }
}

#ifdef AVX2
AVX2 INLINE __m256i pair_at(const int16_t *halves) {
    int32_t pair;
    memcpy(&pair, halves, 4);
    return _mm256_set1_epi32(pair);
}

AVX2 INLINE void add_products(__m256i pixels, const int16_t *halves, __m256i *high, __m256i *low) {
    *high = _mm256_add_epi32(*high, _mm256_madd_epi16(pixels, pair_at(halves)));
    *low = _mm256_add_epi32(*low, _mm256_madd_epi16(pixels, pair_at(halves + 2)));
}

AVX2 INLINE __m256i as_bytes(const __m256i high[4], const __m256i low[4]) {
    __m256i sums[4];
    for (int n = 0; n < 4; n++)
        sums[n] = _mm256_srai_epi32(_mm256_add_epi32(_mm256_slli_epi32(high[n], SPLIT), low[n]), BITS);
    return _mm256_packus_epi16(_mm256_packs_epi32(sums[0], sums[1]), _mm256_packs_epi32(sums[2], sums[3]));
}

/* Makes four pixels of two rows at a time, so `out` has room for a multiple of four. */
AVX2 INLINE void across_with(Plane in, Plane out, Kernel kernel, int taps) {
    const __m256i near = _mm256_broadcastsi128_si256(
        _mm_setr_epi8(0, -1, 4, -1, 1, -1, 5, -1, 2, -1, 6, -1, 3, -1, 7, -1));
    const __m256i far = _mm256_add_epi16(near, _mm256_set1_epi16(8));
    for (int y = 0; y < out.height; y += 2) {
        int next = y + 1 < out.height ? y + 1 : y;
        const uint8_t *upper = in.data + y * in.stride, *lower = in.data + next * in.stride;
        for (int x = 0; x < out.width; x += 4) {
            __m256i high[4], low[4];
#pragma GCC unroll 4
            for (int n = 0; n < 4; n++) {
                const int16_t *halves = kernel.halves + (size_t)(x + n) * taps * 2;
                size_t at = (size_t)kernel.first[x + n] * 4;
                high[n] = _mm256_setzero_si256(), low[n] = _mm256_set1_epi32(1 << (BITS - 1));
                for (int i = 0; i + 4 <= taps; i += 4, at += 16, halves += 8) {
                    __m256i four = _mm256_loadu2_m128i((const void *)(lower + at), (const void *)(upper + at));
                    add_products(_mm256_shuffle_epi8(four, near), halves, &high[n], &low[n]);
                    add_products(_mm256_shuffle_epi8(four, far), halves + 4, &high[n], &low[n]);
                }
                if (taps % 4) {
                    int64_t a, b;
                    memcpy(&a, upper + at, 8), memcpy(&b, lower + at, 8);
                    __m256i two = _mm256_blend_epi32(_mm256_set1_epi64x(a), _mm256_set1_epi64x(b), 0xF0);
                    add_products(_mm256_shuffle_epi8(two, near), halves, &high[n], &low[n]);
                }
            }
            _mm256_storeu2_m128i((void *)(out.data + next * out.stride + x * 4),
                                 (void *)(out.data + y * out.stride + x * 4), as_bytes(high, low));
        }
    }
}

AVX2 static void across_avx2(Plane in, Plane out, Kernel kernel) {
    switch (kernel.taps) { /* so that the usual windows are unrolled */
    case 2: across_with(in, out, kernel, 2); break;
    case 4: across_with(in, out, kernel, 4); break;
    case 6: across_with(in, out, kernel, 6); break;
    default: across_with(in, out, kernel, kernel.taps);
    }
}

/* Makes eight pixels at a time. The last eight of a row overlap those before. */
AVX2 static void down_avx2(Plane in, Plane out, Kernel kernel) {
    const __m256i zero = _mm256_setzero_si256(), half = _mm256_set1_epi32(1 << (BITS - 1));
    for (int y = 0; y < out.height; y++)
        for (int next = 0; next < out.width; next += 8) {
            size_t x = (size_t)clamp(next, 0, out.width - 8) * 4;
            const uint8_t *from = in.data + kernel.first[y] * in.stride + x;
            const int16_t *halves = kernel.halves + (size_t)y * kernel.taps * 2;
            __m256i high[4] = {zero, zero, zero, zero}, low[4] = {half, half, half, half};
            for (int i = 0; i < kernel.taps; i += 2, halves += 4) {
                __m256i a = _mm256_loadu_si256((const void *)(from + i * in.stride));
                __m256i b = _mm256_loadu_si256((const void *)(from + (i + 1) * in.stride));
                __m256i left = _mm256_unpacklo_epi8(a, b), right = _mm256_unpackhi_epi8(a, b);
                add_products(_mm256_unpacklo_epi8(left, zero), halves, &high[0], &low[0]);
                add_products(_mm256_unpackhi_epi8(left, zero), halves, &high[1], &low[1]);
                add_products(_mm256_unpacklo_epi8(right, zero), halves, &high[2], &low[2]);
                add_products(_mm256_unpackhi_epi8(right, zero), halves, &high[3], &low[3]);
            }
            _mm256_storeu_si256((void *)(out.data + y * out.stride + x), as_bytes(high, low));
        }
}
#endif

static int new_plane(Plane *plane, int width, int height) {
    *plane = (Plane){NULL, ((size_t)width + 3) / 4 * 16, width, height};
    return (size_t)height <= SIZE_MAX / plane->stride && (plane->data = malloc(plane->stride * height));
}

/* Replaces `plane` with one in `*owned`, which the caller frees. */
static int resize(Plane *plane, uint8_t **owned, int filter, Axis axis, int is_down, int vector) {
    Plane in = *plane;
    Kernel kernel;
    if (axis.size == axis.scaled) return 1;
    if (!make_kernel(filter, axis, &kernel)) return 0;
    int ok = new_plane(plane, is_down ? in.width : axis.count, is_down ? axis.count : in.height);
    void (*pass)(Plane, Plane, Kernel) = is_down ? down : across;
#ifdef AVX2
    if (vector && kernel.taps % 2 == 0 && plane->width >= 8) pass = is_down ? down_avx2 : across_avx2;
#endif
    if (ok) pass(in, *plane, kernel);
    free(kernel.first), free(*owned);
    *owned = plane->data;
    return ok;
}

INLINE int32_t channel(uint32_t pixel, int c) { return (pixel >> (PY_LITTLE_ENDIAN ? 8 * c : 24 - 8 * c)) & 255; }

INLINE int32_t grey_of(uint32_t pixel) {
    return (channel(pixel, 0) * 19595 + channel(pixel, 1) * 38470 + channel(pixel, 2) * 7471 + 0x8000) >> 16;
}

INLINE uint32_t blended(uint32_t pixel, int32_t base, float factor) {
    uint32_t result = PY_LITTLE_ENDIAN ? 0xFF000000 : 0xFF;
    for (int c = 0; c < 3; c++) {
        int32_t value = (int32_t)((float)base + factor * (float)(channel(pixel, c) - base));
        value = value < 0 ? 0 : value;
        result |= (uint32_t)(value > 255 ? 255 : value) << (PY_LITTLE_ENDIAN ? 8 * c : 24 - 8 * c);
    }
    return result;
}

/* The plane is one of our own, so its pixels are aligned. */
INLINE void enhance_with(Plane plane, Colour colour) {
    uint64_t total = 0;
    for (int y = 0; y < plane.height && colour.kind == CONTRAST; y++) {
        const uint32_t *row = (const uint32_t *)(plane.data + y * plane.stride);
        int32_t sum = 0;
        for (int x = 0; x < plane.width; x++) sum += grey_of(row[x]);
        total += sum;
    }
    int32_t base = (int32_t)((double)total / ((double)plane.width * plane.height) + 0.5);
    for (int y = 0; y < plane.height; y++) {
        uint32_t *row = (uint32_t *)(plane.data + y * plane.stride);
        if (colour.kind == SATURATION)
            for (int x = 0; x < plane.width; x++) row[x] = blended(row[x], grey_of(row[x]), colour.factor);
        else
            for (int x = 0; x < plane.width; x++) row[x] = blended(row[x], base, colour.factor);
    }
}

static void enhance(Plane plane, Colour colour) { enhance_with(plane, colour); }
#ifdef AVX2
AVX2 static void enhance_avx2(Plane plane, Colour colour) { enhance_with(plane, colour); }
#else
#define enhance_avx2 enhance
#endif

/* With a table, `out` gets each value's entry of `item` bytes, in three planes or interleaved.
   With none it gets RGBX. */
typedef struct { uint8_t *out; const uint8_t *table; size_t item; int planar, mirror, upend; } Target;

INLINE void write_with(Plane plane, Target to, size_t item, int planar) {
    size_t area = (size_t)plane.width * plane.height;
    size_t apart = planar ? area * item : item, step = !item ? 4 : planar ? item : 3 * item;
    ptrdiff_t way = to.mirror ? -4 : 4;
    for (int y = 0; y < plane.height; y++) {
        const uint8_t *from = plane.data + (to.upend ? plane.height - 1 - y : y) * plane.stride;
        uint8_t *out = to.out + (size_t)y * plane.width * step;
        from += to.mirror ? (plane.width - 1) * 4 : 0;
#pragma GCC unroll 4
        for (ptrdiff_t x = 0; x < plane.width; x++) {
            uint32_t pixel;
            memcpy(&pixel, from + x * way, 4);
            if (!item) memcpy(out + x * 4, &pixel, 4);
            for (int c = 0; c < 3 && item; c++)
                memcpy(out + x * step + c * apart, to.table + (c * 256 + channel(pixel, c)) * item, item);
        }
    }
}

static void write_out(Plane plane, Target to) {
#define CASE(item) case item: to.planar ? write_with(plane, to, item, 1) : write_with(plane, to, item, 0); break
    switch (to.item) { CASE(0); CASE(1); CASE(2); CASE(4); CASE(8); }
}

static int has_avx2(void) {
#ifdef AVX2
    return __builtin_cpu_supports("avx2") != 0;
#else
    return 0;
#endif
}

static int is_valid(int filter, Axis a) {
    return (filter == BILINEAR || filter == BICUBIC) && a.size > 0 && a.size <= LONGEST && a.scaled > 0 &&
           a.scaled <= LONGEST && a.count > 0 && a.start >= 0 && a.start <= a.scaled - a.count;
}

static int read_colours(PyObject *given, Colour *colours) {
    Py_ssize_t count = PyTuple_Size(given);
    for (Py_ssize_t n = 0; n < count && count <= MOST_COLOURS; n++) {
        if (!PyArg_Parse(PyTuple_GetItem(given, n), "(if)", &colours[n].kind, &colours[n].factor)) return -1;
        if (colours[n].kind < 0 || colours[n].kind > SATURATION || !(fabsf(colours[n].factor) <= 1e6f)) return -1;
    }
    return count <= MOST_COLOURS ? (int)count : -1;
}

static PyObject *span(PyObject *module, PyObject *args) {
    int filter, from, length;
    Axis a;
    if (!PyArg_ParseTuple(args, "i(iiii)", &filter, &a.size, &a.scaled, &a.start, &a.count)) return NULL;
    if (!is_valid(filter, a)) return PyErr_Format(PyExc_ValueError, "the sizes do not fit");
    span_of(filter, a, &from, &length);
    return Py_BuildValue("ii", from, length);
}

static PyObject *render(PyObject *module, PyObject *args) {
    Py_buffer source, table, out;
    Py_ssize_t offset, stride;
    PyObject *given;
    Colour colours[MOST_COLOURS];
    Axis x, y;
    Target to;
    Plane plane = {0};
    int filter, down_first, vector, unused;
    if (!PyArg_ParseTuple(args, "y*nni(iiii)(iiii)pppO!y*pw*p", &source, &offset, &stride, &filter, &x.size,
                          &x.scaled, &x.start, &x.count, &y.size, &y.scaled, &y.start, &y.count, &down_first,
                          &to.mirror, &to.upend, &PyTuple_Type, &given, &table, &to.planar, &out, &vector))
        return NULL;
    int count = read_colours(given, colours), ok = count >= 0 && is_valid(filter, x) && is_valid(filter, y);
    to.out = out.buf, to.table = table.buf, to.item = (size_t)table.len / 768;
    if (ok) {
        span_of(filter, x, &unused, &plane.width), span_of(filter, y, &unused, &plane.height);
        Py_ssize_t row = (Py_ssize_t)plane.width * 4;
        ok = offset >= 0 && stride >= row && offset <= source.len - row &&
             plane.height - 1 <= (source.len - row - offset) / stride && table.len % 768 == 0 && to.item <= 8 &&
             !(to.item & (to.item - 1)) &&
             (uint64_t)out.len == (uint64_t)x.count * y.count * (to.item ? 3 * to.item : 4);
    }
    if (ok) {
        Py_BEGIN_ALLOW_THREADS
        uint8_t *owned = NULL;
        plane.data = (uint8_t *)source.buf + offset, plane.stride = stride;
        vector = vector && has_avx2();
        ok = resize(&plane, &owned, filter, down_first ? y : x, down_first, vector) &&
             resize(&plane, &owned, filter, down_first ? x : y, !down_first, vector);
        if (ok && count && !owned) {
            Plane in = plane;
            ok = new_plane(&plane, in.width, in.height), owned = plane.data;
            for (int n = 0; ok && n < in.height; n++)
                memcpy(plane.data + n * plane.stride, in.data + n * in.stride, (size_t)in.width * 4);
        }
        for (int n = 0; ok && n < count; n++) (vector ? enhance_avx2 : enhance)(plane, colours[n]);
        if (ok) write_out(plane, to);
        free(owned);
        Py_END_ALLOW_THREADS
        if (!ok) PyErr_NoMemory();
    } else if (!PyErr_Occurred()) {
        PyErr_SetString(PyExc_ValueError, "the sizes do not fit");
    }
    PyBuffer_Release(&source), PyBuffer_Release(&table), PyBuffer_Release(&out);
    return ok ? Py_NewRef(Py_None) : NULL;
}

static PyObject *is_vectorised(PyObject *module, PyObject *unused) { return PyBool_FromLong(has_avx2()); }

static PyMethodDef methods[] = {
    {"span", span, METH_VARARGS, "Return the first source pixel that an axis needs, and how many."},
    {"render", render, METH_VARARGS, "Turn the two spans' pixels into the result."},
    {"has_avx2", is_vectorised, METH_NOARGS, "Tell whether this processor can take the vector path."},
    {NULL},
};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_pixels", NULL, 0, methods};

PyMODINIT_FUNC PyInit__pixels(void) { return PyModuleDef_Init(&definition); }
