/* The Python module: it checks the buffers, picks the instruction set and lets go of the GIL. See _native.pyi. */
#include <Python.h>

#include "kernels.h"

#ifdef HAVE_AVX2
#include <cpuid.h>

static int has_avx2(void) {
    unsigned a, b, c, d;
    return __builtin_cpu_supports("avx2") && __get_cpuid(1, &a, &b, &c, &d) && (c & bit_F16C);
}
#else
static int has_avx2(void) { return 0; }
#endif

static int avx2;

/* How many values a buffer holds; -1 unless it is whole blocks of a known format. */
static Py_ssize_t values_in(const Py_buffer *buffer, int format) {
    if (format < 0 || format >= FORMATS || buffer->len % FORMAT[format].bytes) return -1;
    return buffer->len / FORMAT[format].bytes * FORMAT[format].values;
}

static PyObject *misfit(void) {
    PyErr_SetString(PyExc_ValueError, "the buffers' sizes do not suit their formats");
    return NULL;
}

static PyObject *call_convert(PyObject *module, PyObject *args) {
    Py_buffer in, out, weights = {0};
    int from, to, portable;
    PyObject *result;
    (void)module;
    if (!PyArg_ParseTuple(args, "y*iw*ip|y*", &in, &from, &out, &to, &portable, &weights)) return NULL;
    const Py_ssize_t count = values_in(&in, from), width = values_in(&weights, F32);
    const int fits = from < Q8_0 && (from == to ? !out.len : values_in(&out, to) == count);
    if (count >= 0 && fits && width >= 0 && (!width || count % width == 0)) {
        const Importance importance = {weights.buf, (size_t)width};
        float peak;
        Py_BEGIN_ALLOW_THREADS
        peak = convert(avx2 && !portable, in.buf, from, out.buf, to, (size_t)count, importance);
        Py_END_ALLOW_THREADS
        result = PyFloat_FromDouble(peak);
    } else {
        result = misfit();
    }
    PyBuffer_Release(&in);
    PyBuffer_Release(&out);
    PyBuffer_Release(&weights);
    return result;
}

static PyObject *call_compare(PyObject *module, PyObject *args) {
    Py_buffer a, b;
    int a_format, b_format, portable;
    PyObject *result;
    (void)module;
    if (!PyArg_ParseTuple(args, "y*iy*ip", &a, &a_format, &b, &b_format, &portable)) return NULL;
    const Py_ssize_t count = values_in(&a, a_format);
    if (count >= 0 && values_in(&b, b_format) == count) {
        double sums[2];
        Py_BEGIN_ALLOW_THREADS
        compare(avx2 && !portable, a.buf, a_format, b.buf, b_format, (size_t)count, sums);
        Py_END_ALLOW_THREADS
        result = Py_BuildValue("dd", sums[0], sums[1]);
    } else {
        result = misfit();
    }
    PyBuffer_Release(&a);
    PyBuffer_Release(&b);
    return result;
}

static PyMethodDef METHODS[] = {
    {"convert", call_convert, METH_VARARGS, NULL},
    {"compare", call_compare, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};
static PyModuleDef MODULE = {PyModuleDef_HEAD_INIT, "_native", NULL, -1, METHODS, NULL, NULL, NULL, NULL};

PyMODINIT_FUNC PyInit__native(void) {
    PyObject *module = PyModule_Create(&MODULE);
    avx2 = has_avx2();
#ifdef Py_GIL_DISABLED
    if (module) PyUnstable_Module_SetGIL(module, Py_MOD_GIL_NOT_USED);
#endif
    if (module && PyModule_AddObjectRef(module, "AVX2", avx2 ? Py_True : Py_False) < 0) Py_CLEAR(module);
    return module;
}
