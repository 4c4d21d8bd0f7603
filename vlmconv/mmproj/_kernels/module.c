/* The Python module: it checks the buffers, picks the instruction set and lets go of the GIL. See _native.pyi. */
#include <Python.h>

#include "kernels.h"

#ifdef HAVE_AVX2
#include <cpuid.h>

static int best_level(void) {
    unsigned a, b, c, d;
    const int has_f16c = __get_cpuid(1, &a, &b, &c, &d) && (c & bit_F16C);
    if (!has_f16c || !__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return PORTABLE;
    const int has_avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                           __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
    return has_avx512 ? WITH_AVX512 : WITH_AVX2;
}
#else
static int best_level(void) { return PORTABLE; }
#endif

static int best;

static int usable(int level) { return level < PORTABLE ? PORTABLE : level < best ? level : best; }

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
    int from, to, level;
    PyObject *result;
    (void)module;
    if (!PyArg_ParseTuple(args, "y*iw*ii|y*", &in, &from, &out, &to, &level, &weights)) return NULL;
    const Py_ssize_t count = values_in(&in, from), width = values_in(&weights, F32);
    const int fits = from < Q8_0 && (from == to ? !out.len : values_in(&out, to) == count);
    if (count >= 0 && fits && width >= 0 && (!width || count % width == 0)) {
        const Importance importance = {weights.buf, (size_t)width};
        float peak;
        Py_BEGIN_ALLOW_THREADS
        peak = convert(usable(level), in.buf, from, out.buf, to, (size_t)count, importance);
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

static PyObject *call_decode(PyObject *module, PyObject *args) {
    Py_buffer in, out;
    int from, level;
    PyObject *result;
    (void)module;
    if (!PyArg_ParseTuple(args, "y*iw*i", &in, &from, &out, &level)) return NULL;
    const Py_ssize_t count = values_in(&in, from);
    if (count >= 0 && from >= Q8_0 && values_in(&out, F32) == count && (uintptr_t)out.buf % sizeof(float) == 0) {
        Py_BEGIN_ALLOW_THREADS
        decode(usable(level), in.buf, from, out.buf, (size_t)count);
        Py_END_ALLOW_THREADS
        result = Py_NewRef(Py_None);
    } else {
        result = misfit();
    }
    PyBuffer_Release(&in);
    PyBuffer_Release(&out);
    return result;
}

static PyObject *call_multiply(PyObject *module, PyObject *args) {
    Py_buffer in, out;
    int from, to, level;
    float factor;
    PyObject *result;
    (void)module;
    if (!PyArg_ParseTuple(args, "y*ifw*ii", &in, &from, &factor, &out, &to, &level)) return NULL;
    const Py_ssize_t count = values_in(&in, from);
    if (count >= 0 && from < Q8_0 && (to == F32 || to == BF16) && values_in(&out, to) == count) {
        Py_BEGIN_ALLOW_THREADS
        multiply(usable(level), in.buf, from, factor, out.buf, to, (size_t)count);
        Py_END_ALLOW_THREADS
        result = Py_NewRef(Py_None);
    } else {
        result = misfit();
    }
    PyBuffer_Release(&in);
    PyBuffer_Release(&out);
    return result;
}

static PyObject *call_weighted_squares(PyObject *module, PyObject *args) {
    Py_buffer in, weights, out;
    int from, level;
    PyObject *result;
    (void)module;
    if (!PyArg_ParseTuple(args, "y*iy*w*i", &in, &from, &weights, &out, &level)) return NULL;
    const Py_ssize_t count = values_in(&in, from), width = values_in(&weights, F32), rows = out.len / 8;
    if (count >= 0 && from < Q8_0 && width > 0 && count % width == 0 && count / width == rows) {
        const Importance importance = {weights.buf, (size_t)width};
        Py_BEGIN_ALLOW_THREADS
        weighted_squares(usable(level), in.buf, from, importance, (size_t)rows, out.buf);
        Py_END_ALLOW_THREADS
        result = Py_NewRef(Py_None);
    } else {
        result = misfit();
    }
    PyBuffer_Release(&in);
    PyBuffer_Release(&weights);
    PyBuffer_Release(&out);
    return result;
}

static PyObject *call_compare(PyObject *module, PyObject *args) {
    Py_buffer a, b;
    int a_format, b_format, level;
    PyObject *result;
    (void)module;
    if (!PyArg_ParseTuple(args, "y*iy*ii", &a, &a_format, &b, &b_format, &level)) return NULL;
    const Py_ssize_t count = values_in(&a, a_format);
    if (count >= 0 && values_in(&b, b_format) == count) {
        double sums[2];
        Py_BEGIN_ALLOW_THREADS
        compare(usable(level), a.buf, a_format, b.buf, b_format, (size_t)count, sums);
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
    {"decode", call_decode, METH_VARARGS, NULL},
    {"multiply", call_multiply, METH_VARARGS, NULL},
    {"weighted_squares", call_weighted_squares, METH_VARARGS, NULL},
    {"compare", call_compare, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};
static PyModuleDef MODULE = {PyModuleDef_HEAD_INIT, "_native", NULL, -1, METHODS, NULL, NULL, NULL, NULL};

PyMODINIT_FUNC PyInit__native(void) {
    PyObject *module = PyModule_Create(&MODULE);
    best = best_level();
#ifdef Py_GIL_DISABLED
    if (module) PyUnstable_Module_SetGIL(module, Py_MOD_GIL_NOT_USED);
#endif
    if (module && PyModule_AddIntConstant(module, "BEST_LEVEL", best) < 0) Py_CLEAR(module);
    return module;
}
