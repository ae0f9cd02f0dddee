/* The kernels' boundary with Python: it checks types and shapes, and lets go of the GIL. */

#define Py_LIMITED_API 0x030B0000
#include <Python.h>

#include "kernels.h"

#define COUNT(array) (sizeof(array) / sizeof(*(array)))

typedef struct {
    const char *format;
    int dimensions, writable, optional;
    PyObject *object;
    Py_buffer view; /* all zero for an optional array that is None */
} Array;

static int acquire(Array *arrays, size_t count)
{
    for (Array *a = arrays; a < arrays + count; a++) {
        const int flags = PyBUF_C_CONTIGUOUS | PyBUF_FORMAT | (a->writable ? PyBUF_WRITABLE : 0);
        if (a->optional && a->object == Py_None)
            continue;
        if (PyObject_GetBuffer(a->object, &a->view, flags) < 0)
            return 0;
        if (a->view.ndim != a->dimensions || strcmp(a->view.format, a->format) != 0) {
            PyErr_Format(PyExc_ValueError, "an array must be of type '%s' in %d dimensions",
                         a->format, a->dimensions);
            return 0;
        }
    }
    return 1;
}

static PyObject *release(Array *arrays, size_t count)
{
    for (Array *a = arrays; a < arrays + count; a++)
        PyBuffer_Release(&a->view);
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

static int has_shape(const Py_buffer *view, long rows, long columns)
{
    return view->shape[0] == rows && view->shape[1] == columns;
}

static void checked_linear(Py_buffer *x, Py_buffer *panels, Py_buffer *bias, Py_buffer *residual,
                           Py_buffer *out, int threads)
{
    const Kernels *kernels = kernels_for(panels->shape[2]);
    const Linear p = {x->buf, panels->buf, bias->buf, residual->buf, out->buf,
                      x->shape[0], panels->shape[1], panels->shape[0] * panels->shape[2]};

    if (!kernels || threads < 1 || p.depth < 1 || bias->shape[0] != p.columns ||
        !has_shape(x, p.rows, p.depth) || !has_shape(out, p.rows, p.columns) ||
        (residual->obj && !has_shape(residual, p.rows, p.columns))) {
        PyErr_SetString(PyExc_ValueError, "the shapes of a linear layer do not agree");
        return;
    }
    Py_BEGIN_ALLOW_THREADS
    run_linear(kernels, &p, threads);
    Py_END_ALLOW_THREADS
}

static PyObject *linear(PyObject *module, PyObject *arguments)
{
    Array a[] = {{"f", 2}, {"f", 3}, {"f", 1}, {"f", 2, .optional = 1}, {"f", 2, .writable = 1}};
    int threads;

    if (PyArg_ParseTuple(arguments, "OOOOOi", &a[0].object, &a[1].object, &a[2].object,
                         &a[3].object, &a[4].object, &threads) &&
        acquire(a, COUNT(a)))
        checked_linear(&a[0].view, &a[1].view, &a[2].view, &a[3].view, &a[4].view, threads);
    return release(a, COUNT(a));
}

/* The longest of the sequences, or 0 unless they cover the tokens exactly. */
static long longest_sequence(const long *bounds, long sequences, long tokens)
{
    long longest = 0;

    if (sequences < 1 || bounds[0] != 0 || bounds[sequences] != tokens)
        return 0;
    for (long i = 0; i < sequences; i++) {
        if (bounds[i + 1] <= bounds[i])
            return 0;
        if (bounds[i + 1] - bounds[i] > longest)
            longest = bounds[i + 1] - bounds[i];
    }
    return longest;
}

static void checked_attention(Py_buffer *qkv, Py_buffer *bounds, Py_buffer *relative,
                              Py_buffer *out, long width, int threads)
{
    const Kernels *kernels = kernels_for(width);
    const long tokens = qkv->shape[0], sequences = bounds->shape[0] - 1;
    const Attention a = {qkv->buf, bounds->buf, relative->buf, out->buf, sequences,
                         longest_sequence(bounds->buf, sequences, tokens), qkv->shape[2],
                         qkv->shape[3], relative->obj ? (relative->shape[1] + 1) / 2 : 0};
    int done;

    if (!kernels || threads < 1 || !a.longest || qkv->shape[1] != 3 || a.head_size < 1 ||
        a.head_size % ATTENTION_ROWS || !has_shape(out, tokens, a.heads * a.head_size) ||
        (relative->obj && (a.reach < a.longest || !has_shape(relative, a.heads, 2 * a.reach - 1)))) {
        PyErr_SetString(PyExc_ValueError, "the shapes of an attention do not agree");
        return;
    }
    Py_BEGIN_ALLOW_THREADS
    done = run_attention(kernels, &a, threads);
    Py_END_ALLOW_THREADS
    if (!done)
        PyErr_NoMemory();
}

static PyObject *attention(PyObject *module, PyObject *arguments)
{
    Array a[] = {{"f", 4}, {"l", 1}, {"f", 2, .optional = 1}, {"f", 2, .writable = 1}};
    long width;
    int threads;

    if (PyArg_ParseTuple(arguments, "OOOOli", &a[0].object, &a[1].object, &a[2].object,
                         &a[3].object, &width, &threads) &&
        acquire(a, COUNT(a)))
        checked_attention(&a[0].view, &a[1].view, &a[2].view, &a[3].view, width, threads);
    return release(a, COUNT(a));
}

static PyObject *supports(PyObject *module, PyObject *width)
{
    const long asked = PyLong_AsLong(width);
    return PyErr_Occurred() ? NULL : PyBool_FromLong(kernels_for(asked) != NULL);
}

static PyMethodDef methods[] = {
    {"linear", linear, METH_VARARGS, "linear(x, panels, bias, residual, out, threads)"},
    {"attention", attention, METH_VARARGS, "attention(qkv, bounds, relative, out, width, threads)"},
    {"supports", supports, METH_O, "Whether this processor can run panels of the given width."},
    {NULL},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_native", NULL, 0, methods};

PyMODINIT_FUNC PyInit__native(void)
{
    return PyModule_Create(&definition);
}
