/* The CPU kernels' boundary: it checks shapes, picks an instruction set and lets go of the GIL. */

#define Py_LIMITED_API 0x030B0000
#include <Python.h>
#include <string.h>

#define TILE_ROWS 6               /* twelve sums, two weights and an input fill 16 registers */
#define BLOCK_BYTES (192 * 1024)  /* of x: it stays in the L2 cache while every panel passes */
#define MIN_BLOCK_TILES 8         /* or the weight is read from memory too often */

typedef struct {
    const float *x, *weight, *bias, *residual;
    float *out;
    long rows, depth, columns;
} Linear;

typedef void Panel(const Linear *p, long row, long end, long column);

#if defined(__x86_64__)
#define NAME(name) name##_avx2
#define TARGET "avx2,fma"
#define LANES 8
#include "linear.h"

#define NAME(name) name##_avx512
#define TARGET "avx512f,fma"
#define LANES 16
#include "linear.h"
#endif

/* The kernel for panels of this width, if this processor can run it. */
static Panel *kernel_for(long width)
{
#if defined(__x86_64__)
    if (width == 32 && __builtin_cpu_supports("avx512f"))
        return panel_avx512;
    if (width == 16 && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))
        return panel_avx2;
#endif
    return NULL;
}

static void run_linear(const Linear *p, Panel *panel, long width, int threads)
{
    long tiles = BLOCK_BYTES / (TILE_ROWS * p->depth * sizeof(float));
    const long block = TILE_ROWS * (tiles > MIN_BLOCK_TILES ? tiles : MIN_BLOCK_TILES);

#pragma omp parallel num_threads(threads) if (threads > 1)
    for (long row = 0; row < p->rows; row += block) {
        const long end = row + block < p->rows ? row + block : p->rows;
#pragma omp for schedule(static) nowait
        for (long column = 0; column < p->columns; column += width)
            panel(p, row, end, column);
    }
}

static int view_floats(PyObject *array, Py_buffer *view, int dimensions, int flags)
{
    if (PyObject_GetBuffer(array, view, PyBUF_C_CONTIGUOUS | PyBUF_FORMAT | flags) < 0)
        return 0;
    if (view->ndim == dimensions && strcmp(view->format, "f") == 0)
        return 1;
    PyErr_Format(PyExc_ValueError, "expected float32 in %d dimensions", dimensions);
    return 0;
}

static int has_shape(const Py_buffer *view, long rows, long columns)
{
    return view->shape[0] == rows && view->shape[1] == columns;
}

static PyObject *linear(PyObject *module, PyObject *arguments)
{
    PyObject *given[5], *result = NULL;
    Py_buffer x = {0}, weight = {0}, bias = {0}, residual = {0}, out = {0};
    int threads;

    if (!PyArg_ParseTuple(arguments, "OOOOOi", given, given + 1, given + 2, given + 3, given + 4,
                          &threads))
        return NULL;
    if (view_floats(given[0], &x, 2, 0) && view_floats(given[1], &weight, 3, 0) &&
        view_floats(given[2], &bias, 1, 0) &&
        (given[3] == Py_None || view_floats(given[3], &residual, 2, 0)) &&
        view_floats(given[4], &out, 2, PyBUF_WRITABLE)) {
        const long width = weight.shape[2];
        const Linear p = {x.buf, weight.buf, bias.buf, residual.buf, out.buf,
                          x.shape[0], weight.shape[1], weight.shape[0] * width};
        Panel *panel = kernel_for(width);

        if (!panel || threads < 1 || p.depth < 1 || bias.shape[0] != p.columns ||
            !has_shape(&x, p.rows, p.depth) || !has_shape(&out, p.rows, p.columns) ||
            (residual.obj && !has_shape(&residual, p.rows, p.columns))) {
            PyErr_SetString(PyExc_ValueError, "the shapes of a linear layer do not agree");
        } else {
            Py_BEGIN_ALLOW_THREADS
            run_linear(&p, panel, width, threads);
            Py_END_ALLOW_THREADS
            result = Py_NewRef(Py_None);
        }
    }
    PyBuffer_Release(&x);
    PyBuffer_Release(&weight);
    PyBuffer_Release(&bias);
    PyBuffer_Release(&residual);
    PyBuffer_Release(&out);
    return result;
}

static PyObject *supports(PyObject *module, PyObject *width)
{
    const long asked = PyLong_AsLong(width);
    return PyErr_Occurred() ? NULL : PyBool_FromLong(kernel_for(asked) != NULL);
}

static PyMethodDef methods[] = {
    {"linear", linear, METH_VARARGS, "linear(x, panels, bias, residual or None, out, threads)"},
    {"supports", supports, METH_O, "Whether this processor can run panels of the given width."},
    {NULL},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_native", NULL, 0, methods};

PyMODINIT_FUNC PyInit__native(void)
{
    return PyModule_Create(&definition);
}
