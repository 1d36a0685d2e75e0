// The extension module zerorng._native: the other files' methods, what it was built for, and the instruction set.
#include <Python.h>

#include <cstring>

#include "runtime.h"
#include "spans.h"

extern PyMethodDef link_methods[];
extern PyMethodDef philox_methods[];
extern PyMethodDef piece_methods[];

namespace zerorng {
namespace {

constexpr int kInterfaceVersion = 4;  // _INTERFACE_VERSION in zerorng/_ops/backend.py.

PyObject* built_for(PyObject*, PyObject*) {
    const Kernels& kernels = active_kernels();
    PyObject* rules = PyList_New(0);
    for (int id = 0; rules && id < kernels.rule_count; ++id) {
        const Rule& rule = kernels.rules[id];
        PyObject* row = Py_BuildValue("isii", id, rule.name, rule.row_length, rule.state_count);
        if (!row || PyList_Append(rules, row) < 0) Py_CLEAR(rules);
        Py_XDECREF(row);
    }
    return rules ? Py_BuildValue("iN", kInterfaceVersion, rules) : nullptr;
}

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

PyMethodDef own_methods[] = {
    {"built_for", built_for, METH_NOARGS, "The interface's version, and each rule's id, name and sizes."},
    {"supported_isas", supported_isas, METH_NOARGS, "The instruction sets that this processor runs, best last."},
    {"use_isa", use_isa, METH_VARARGS, "Run all kernels with the named instruction set."},
    {nullptr, nullptr, 0, nullptr},
};

PyModuleDef definition = {
    PyModuleDef_HEAD_INIT, "zerorng._native", "zerorng's CPU kernels.", -1, own_methods, nullptr, nullptr, nullptr,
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
