/* Decode one region of a plain JPEG with libjpeg-turbo. Whatever libjpeg complains of is refused,
   so that Pillow decides what becomes of it. There is no global state. */
#include <Python.h>
#include <setjmp.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>

#include <jpeglib.h>

#ifndef JCS_EXTENSIONS
#error "this needs libjpeg-turbo"
#endif

/* Colour is interpolated from the neighbours, and in another way if a row is very short. */
enum { MARGIN = 2, NARROWEST = 16, WIDEST_BLOCK = 16 };

typedef struct {
    struct jpeg_error_mgr errors; /* first, so that a handler can find the rest */
    jmp_buf escape;
    struct jpeg_decompress_struct jpeg;
} Decoder;

typedef struct { int width, height, left, top, columns, rows; size_t stride, offset; } Region;

static void give_up(j_common_ptr jpeg) { longjmp(((Decoder *)jpeg->err)->escape, 1); }

static void on_message(j_common_ptr jpeg, int level) {
    if (level < 0) give_up(jpeg);
}

/* A region hides damage elsewhere. If only restart markers lie between the scan and the end
   marker, nothing that is left unread can make a whole decode fail. FF FF 00 is damage too: it
   draws no complaint, but its pixels depend on how much of the file libjpeg is given at a time. */
static int reaches_the_end(const uint8_t *at, const uint8_t *end) {
    while (at < end && (at = memchr(at, 0xFF, end - at)) && ++at < end) {
        if (*at == 0xFF && end - at > 1 && !at[1]) return 0;
        if (*at && *at != 0xFF && (*at & 0xF8) != JPEG_RST0) return *at == JPEG_EOI;
    }
    return 0;
}

/* Tell whether the header has only segments of which Pillow can have nothing to say, so that it
   need not read them: JFIF's, comments and tables. */
static int is_bare(const uint8_t *data, size_t length) {
    for (size_t at = 2, size; at + 4 <= length && data[at] == 0xFF; at += 2 + size) {
        size = (size_t)data[at + 2] << 8 | data[at + 3];
        uint8_t kind = data[at + 1];
        if (kind == 0xDA) return 1;
        if (size < 2 || !(kind == JPEG_APP0 ? size >= 16 : memchr("\xC0\xC4\xDB\xDD\xFE", kind, 5) != NULL)) break;
    }
    return 0;
}

/* These are the kinds that the start-up proof covers. */
static int is_plain(j_decompress_ptr jpeg) {
    if (jpeg->data_precision != 8 || jpeg->arith_code || jpeg_has_multiple_scans(jpeg)) return 0;
    if (jpeg->jpeg_color_space != JCS_YCbCr && jpeg->jpeg_color_space != JCS_GRAYSCALE) return 0;
    for (int c = jpeg->num_components > 1; c < jpeg->num_components; c++)
        if (jpeg->comp_info[c].h_samp_factor != 1 || jpeg->comp_info[c].v_samp_factor != 1) return 0;
    return jpeg->comp_info[0].h_samp_factor <= 2 &&
           jpeg->comp_info[0].v_samp_factor <= jpeg->comp_info[0].h_samp_factor && jpeg->Ss == 0;
}

/* With no `out`, it stops before the first row, having checked the file and noted its size. */
static int read_region(Decoder *decoder, Py_buffer *file, Region *region, uint8_t *out) {
    j_decompress_ptr jpeg = &decoder->jpeg;
    if (setjmp(decoder->escape)) return 0;
    jpeg_create_decompress(jpeg);
    jpeg_mem_src(jpeg, file->buf, (unsigned long)file->len);
    jpeg_read_header(jpeg, TRUE);
    if (!out) region->width = jpeg->image_width, region->height = jpeg->image_height;
    if (jpeg->image_width != (JDIMENSION)region->width || jpeg->image_height != (JDIMENSION)region->height) return 0;
    if (!is_plain(jpeg)) return 0;
    if (!out && !reaches_the_end(jpeg->src->next_input_byte, (uint8_t *)file->buf + file->len)) return 0;
    jpeg->out_color_space = JCS_EXT_RGBX;
    jpeg_start_decompress(jpeg);
    if (!out) return 1;
    int from = region->left - MARGIN, to = region->left + region->columns + MARGIN;
    if (region->columns < NARROWEST) from -= NARROWEST, to += NARROWEST;
    JDIMENSION first = from < 0 ? 0 : from, span = (to > region->width ? region->width : to) - first;
    jpeg_crop_scanline(jpeg, &first, &span);
    if ((size_t)span * 4 > region->stride) return 0;
    region->offset = (size_t)(region->left - first) * 4;
    if (region->top && jpeg_skip_scanlines(jpeg, region->top) != (JDIMENSION)region->top) return 0;
    for (int y = 0, read; y < region->rows; y += read) {
        JSAMPROW rows[WIDEST_BLOCK];
        int count = region->rows - y < WIDEST_BLOCK ? region->rows - y : WIDEST_BLOCK;
        for (int n = 0; n < count; n++) rows[n] = out + (y + n) * region->stride;
        if (!(read = jpeg_read_scanlines(jpeg, rows, count))) return 0;
    }
    return 1;
}

static int run(Py_buffer *file, Region *region, uint8_t *out) {
    int ok;
    Py_BEGIN_ALLOW_THREADS
    Decoder decoder = {0};
    decoder.jpeg.err = jpeg_std_error(&decoder.errors);
    decoder.errors.error_exit = give_up, decoder.errors.emit_message = on_message;
    ok = file->len <= INT32_MAX && read_region(&decoder, file, region, out);
    jpeg_destroy_decompress(&decoder.jpeg);
    Py_END_ALLOW_THREADS
    return ok;
}

static PyObject *inspect(PyObject *module, PyObject *args) {
    Py_buffer file;
    Region r = {0};
    if (!PyArg_ParseTuple(args, "y*", &file)) return NULL;
    int ok = run(&file, &r, NULL), bare = ok && is_bare(file.buf, file.len);
    PyBuffer_Release(&file);
    return ok ? Py_BuildValue("(ii)i", r.width, r.height, bare) : Py_NewRef(Py_None);
}

static PyObject *decode(PyObject *module, PyObject *args) {
    Py_buffer file;
    Region r = {0};
    PyObject *pixels = NULL, *result = NULL;
    if (!PyArg_ParseTuple(args, "y*(ii)iiii", &file, &r.width, &r.height, &r.left, &r.top, &r.columns, &r.rows))
        return NULL;
    if (r.width < 1 || r.width > JPEG_MAX_DIMENSION || r.height < 1 || r.height > JPEG_MAX_DIMENSION ||
        r.columns < 1 || r.left < 0 || r.left > r.width - r.columns || r.rows < 1 || r.top < 0 ||
        r.top > r.height - r.rows) {
        PyErr_SetString(PyExc_ValueError, "the region is outside the image");
    } else {
        r.stride = ((size_t)r.columns + 2 * (MARGIN + NARROWEST) + WIDEST_BLOCK + 7) / 8 * 32;
        if (r.columns == r.width) r.stride = (size_t)r.width * 4; /* no margin, so a cache can keep it as it is */
        int fits = (size_t)r.rows <= PY_SSIZE_T_MAX / r.stride;
        pixels = fits ? PyBytes_FromStringAndSize(NULL, r.stride * r.rows) : PyErr_NoMemory();
    }
    if (pixels && run(&file, &r, (uint8_t *)PyBytes_AsString(pixels)))
        result = Py_BuildValue("Onn", pixels, (Py_ssize_t)r.offset, (Py_ssize_t)r.stride);
    else if (pixels)
        result = Py_NewRef(Py_None);
    Py_XDECREF(pixels);
    PyBuffer_Release(&file);
    return result;
}

static PyMethodDef methods[] = {
    {"inspect", inspect, METH_VARARGS, "Return a plain, whole JPEG's size and whether it is bare, or None."},
    {"decode", decode, METH_VARARGS, "Return a region's RGBX bytes, offset and stride, or None."},
    {NULL},
};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_jpeg", NULL, 0, methods};

PyMODINIT_FUNC PyInit__jpeg(void) { return PyModuleDef_Init(&definition); }
