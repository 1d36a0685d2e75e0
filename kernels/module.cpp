// The extension module zerorng._native: the method tables of the other files, and the choice of instruction set.
#include <Python.h>

#include <cstring>

#include "runtime.h"

extern PyMethodDef link_methods[];
extern PyMethodDef philox_methods[];
extern PyMethodDef piece_methods[];

namespace zerorng {
namespace {

PyObject* supported_isas(PyObject*, PyObject*) {
    PyObject* names = PyList_New(0);
    for (int isa = 0; names && isa < kIsaCount; ++isa) {
        if (!isa_supported(Isa(isa))) continue;
        PyObject* name = PyUnicode_FromString(kIsaNames[isa]);
        if (!name || PyList_Append(names, name) < 0) Py_CLEAR(names);
        Py_XDECREF(name);
    }
    return names;
}

PyObject* use_isa(PyObject*, PyObject* args) {
    const char* name;
    if (!PyArg_ParseTuple(args, "s", &name)) return nullptr;
    for (int isa = 0; isa < kIsaCount; ++isa) {
        if (std::strcmp(name, kIsaNames[isa]) == 0 && isa_supported(Isa(isa))) {
            chosen_isa = Isa(isa);
            Py_RETURN_NONE;
        }
    }
    return PyErr_Format(PyExc_ValueError, "This processor does not support '%s'.", name);
}

PyMethodDef isa_methods[] = {
    {"supported_isas", supported_isas, METH_NOARGS, "The instruction sets that this processor runs, best last."},
    {"use_isa", use_isa, METH_VARARGS, "Run all kernels with the named instruction set."},
    {nullptr, nullptr, 0, nullptr},
};

PyModuleDef definition = {
    PyModuleDef_HEAD_INIT, "zerorng._native", "zerorng's CPU kernels.", -1, isa_methods, nullptr, nullptr, nullptr,
    nullptr,
};

}  // namespace
}  // namespace zerorng

PyMODINIT_FUNC PyInit__native() {
    PyObject* module = PyModule_Create(&zerorng::definition);
    for (PyMethodDef* methods : {link_methods, philox_methods, piece_methods}) {
        if (module && PyModule_AddFunctions(module, methods) < 0) Py_CLEAR(module);
    }
    return module;
}
