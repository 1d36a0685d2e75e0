// Checked views of what Python passes: arrays, tensor tables and buffers. A failed check throws Refusal.
#pragma once

#include <Python.h>

#include <new>
#include <string>
#include <type_traits>

#include "spans.h"

namespace zerorng {

struct Refusal {
    std::string message;
};

inline std::string text(const char* words) { return words; }
inline std::string text(int64_t number) { return std::to_string(number); }
inline std::string text(Dtype dtype) {
    static const char* const names[] = {"nothing", "float16", "bfloat16", "float32", "float64", "int16", "int8", "uint8"};
    return uint64_t(dtype) < 8 ? names[int64_t(dtype)] : "an unknown dtype";
}

template <class... Parts>
[[noreturn]] __attribute__((cold, noinline)) void refuse(Parts... parts) {
    throw Refusal{(text(parts) + ...)};
}

// Whether [start, start + numel) lies within [0, size), without overflowing.
inline bool within(int64_t start, int64_t numel, int64_t size) {
    return start >= 0 && numel >= 0 && start <= size && numel <= size - start;
}

// An object with the buffer protocol, read as rows of T and held until the call ends. None has no rows.
template <class T>
class Array {
  public:
    explicit Array(const char* name) : name(name) {}
    Array(const Array&) = delete;
    ~Array() {
        if (view.obj) PyBuffer_Release(&view);
    }

    // A converter for PyArg_ParseTuple's "O&".
    static int parse(PyObject* object, void* array) {
        return object == Py_None || PyObject_GetBuffer(object, &static_cast<Array*>(array)->view, PyBUF_SIMPLE) == 0;
    }

    explicit operator bool() const { return view.obj; }
    int64_t size() const { return view.len / sizeof(T); }
    T* begin() const { return static_cast<T*>(view.buf); }
    T* end() const { return begin() + size(); }
    T& at(int64_t row) const {
        if (uint64_t(row) >= uint64_t(size())) refuse(name, " has no entry ", row, ": it has ", size(), ".");
        return begin()[row];
    }

    const char* const name;

  private:
    Py_buffer view = {};
};

struct Piece {
    int64_t index, start, numel, segment, offset;
};

struct Slot {
    int64_t address;
    Dtype dtype;
    int64_t origin, numel;
};

struct Table : Array<const Slot> {
    using Array::Array;

    // The piece's elements; absent if its slot is empty.
    Span find(const Piece& piece) const {
        const Slot& slot = at(piece.index);
        if (slot.dtype == Dtype::none) return {};
        if (piece.start < slot.origin || !within(piece.start - slot.origin, piece.numel, slot.numel)) {
            refuse("A piece of ", piece.numel, " elements at ", piece.start, " lies outside ", name, "[", piece.index,
                   "], which holds ", slot.numel, " at ", slot.origin, ".");
        }
        return Span{reinterpret_cast<char*>(slot.address), slot.dtype}.from(piece.start - slot.origin);
    }

    Span require(const Piece& piece, Dtype dtype) const {
        const Span span = find(piece);
        if (span.dtype != dtype) refuse_dtype(piece, dtype);
        return span;
    }

    // For reading: the slot may also be empty, or have 16 bits where float32 is wanted.
    Span find_as(const Piece& piece, Dtype dtype) const {
        const Span span = find(piece);
        const bool widens = is_16_bit(span.dtype) && dtype == Dtype::float32;
        if (span && span.dtype != dtype && !widens) refuse_dtype(piece, dtype);
        return span;
    }

    [[noreturn]] void refuse_dtype(const Piece& piece, Dtype dtype) const {
        refuse(name, "[", piece.index, "] holds ", at(piece.index).dtype, " where ", dtype, " is needed.");
    }
};

struct Buffer {
    long long address, code, numel;

    Dtype dtype() const { return Dtype(code); }

    Span find(const Piece& piece, int64_t segment_start) const {
        if (!within(segment_start, piece.offset, numel) || !within(segment_start + piece.offset, piece.numel, numel)) {
            refuse("A piece of ", piece.numel, " elements at ", segment_start, " + ", piece.offset,
                   " lies outside the buffer, which holds ", numel, ".");
        }
        return Span{reinterpret_cast<char*>(address), dtype()}.from(segment_start + piece.offset);
    }
};

// Lets other Python threads run for as long as it lives.
struct Unlocked {
    PyThreadState* state = PyEval_SaveThread();
    ~Unlocked() noexcept(false) { PyEval_RestoreThread(state); }  // At exit this ends a daemon thread.
};

// Makes a Python method of a function that returns its result, or true for None; or else sets an error or throws.
template <auto kFunction>
PyObject* method(PyObject*, PyObject* args) {
    try {
        if constexpr (std::is_same_v<decltype(kFunction(args)), bool>) {
            if (kFunction(args)) Py_RETURN_NONE;
        } else {
            return kFunction(args);
        }
    } catch (const Refusal& refusal) {
        PyErr_SetString(PyExc_ValueError, refusal.message.c_str());
    } catch (const std::bad_alloc&) {
        PyErr_NoMemory();
    }
    return nullptr;
}

}  // namespace zerorng
