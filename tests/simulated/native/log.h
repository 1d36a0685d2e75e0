// What the device has seen: races, host waits, launches and collectives. Also the lock on all of the device's state.
#pragma once

#include <Python.h>

#include <map>
#include <mutex>
#include <string>
#include <string_view>
#include <vector>

namespace sim {

// State is never destroyed, because tensors may be freed after static destructors have run.
// Whoever holds this lock must neither take the GIL nor let go of a tensor.
inline std::mutex& state_mutex = *new std::mutex;
using Lock = std::lock_guard<std::mutex>;

using Tally = std::map<std::string, int64_t>;

struct Log {
    Tally races;        // by description
    Tally host_waits;   // by what was called, and where
    Tally launches;     // by operator
    Tally collectives;  // by name
};
inline Log& seen = *new Log;

inline std::string& torch_folder = *new std::string;

// `what`, and the innermost Python line outside torch that led to it. This takes the GIL.
inline std::string with_caller(std::string what) {
    PyGILState_STATE gil = PyGILState_Ensure();
    PyFrameObject* frame = PyEval_GetFrame();
    Py_XINCREF(frame);
    while (frame) {
        PyCodeObject* code = PyFrame_GetCode(frame);
        std::string_view path = PyUnicode_AsUTF8(code->co_filename);
        PyFrameObject* next = nullptr;
        if (path.starts_with(torch_folder)) {
            next = PyFrame_GetBack(frame);
        } else {
            what.append(" at ").append(path.substr(path.rfind('/') + 1));
            what.append(":").append(std::to_string(PyFrame_GetLineNumber(frame)));
        }
        Py_DECREF(code);
        Py_DECREF(frame);
        frame = next;
    }
    PyGILState_Release(gil);
    return what;
}

}  // namespace sim
