// Links as Python calls them. A chunk is checked as a whole before it is queued.
#include "link.h"

#if defined(__linux__)
namespace zerorng {
namespace {

constexpr char kCapsuleName[] = "zerorng.Link";

PyObject* wrap(std::unique_ptr<Link> link) {
    PyObject* const capsule = PyCapsule_New(link.get(), kCapsuleName, [](PyObject* dying) {
        delete static_cast<Link*>(PyCapsule_GetPointer(dying, kCapsuleName));
    });
    if (capsule) link.release();
    return capsule;
}

int parse_link(PyObject* capsule, void* link) {
    return (*static_cast<Link**>(link) = static_cast<Link*>(PyCapsule_GetPointer(capsule, kCapsuleName))) != nullptr;
}

void check_group_rank(int group_rank, int64_t size) {
    if (group_rank < 0 || group_rank >= size) refuse("Group rank ", group_rank, " is not one of ", size, " ranks.");
}

PyObject* make_shm_link(PyObject* args) {
    int group_rank, size;
    Array<char> memory("memory");
    long long slot_bytes;
    double spin_s;
    if (!PyArg_ParseTuple(args, "iiO&Ld", &group_rank, &size, memory.parse, &memory, &slot_bytes, &spin_s)) {
        return nullptr;
    }
    check_group_rank(group_rank, size);
    const bool is_aligned = (slot_bytes | reinterpret_cast<uintptr_t>(memory.begin())) % kLineBytes == 0;
    if (!is_aligned || slot_bytes <= 0 || slot_bytes > (memory.size() / size - 2 * kLineBytes) / kInFlight) {
        refuse(memory.size(), " bytes don't hold aligned slots of ", int64_t{slot_bytes}, " for ", size, " ranks.");
    }
    return wrap(shm_link(group_rank, size, memory.begin(), slot_bytes, spin_s));
}

PyObject* make_socket_link(PyObject* args) {
    int group_rank;
    Indices descriptors("descriptors");
    if (!PyArg_ParseTuple(args, "iO&", &group_rank, descriptors.parse, &descriptors)) return nullptr;
    check_group_rank(group_rank, descriptors.size());
    return wrap(socket_link(group_rank, {descriptors.begin(), descriptors.end()}));
}

// Sorts the pieces into segments and queues them. `visit` sees those of this rank's segment.
template <class Visit>
void queue(Link& link, bool gathers, Dtype dtype, const Table& table, const Pieces& pieces, const Visit& visit) {
    if (link.is_closed) refuse("The link is closed.");
    if (dtype < Dtype::float16 || dtype > Dtype::float64) refuse("A chunk can't hold ", dtype, ".");
    Chunk chunk{gathers, dtype, std::vector<Segment>(link.size)};
    for (const Piece& piece : pieces) {
        if (piece.numel == 0) continue;
        check_group_rank(piece.segment, link.size);
        Segment& segment = chunk.segments[piece.segment];
        if (piece.offset != segment.width || !within(piece.offset, piece.numel, INT64_MAX / 16 / link.size)) {
            refuse("A piece of ", piece.numel, " elements at ", piece.offset, " does not continue its segment.");
        }
        const Span tensor = gathers ? table.require(piece, dtype) : table.find_as(piece, dtype);
        segment.parts.push_back({tensor, piece.offset, piece.numel});
        segment.width += piece.numel;
        if (piece.segment == link.group_rank) visit(chunk, piece, segment.parts.back());
    }
    for (int segment = 1; segment < link.size; ++segment) {
        chunk.segments[segment].start = chunk.segments[segment - 1].start + chunk.segments[segment - 1].width;
    }
    if (chunk.bytes() > link.most_bytes) refuse("A chunk of ", chunk.bytes(), " bytes exceeds ", link.most_bytes, ".");
    link.add(std::move(chunk));
}

bool queue_scatter(PyObject* args) {
    Link* link;
    Pieces pieces("pieces");
    long long code;
    Table source("source");
    SumTarget target;
    if (!PyArg_ParseTuple(args, "O&O&LO&O&", parse_link, &link, pieces.parse, &pieces, &code, source.parse, &source,
                          target.parse, &target)) {
        return false;
    }
    queue(*link, false, Dtype(code), source, pieces, [&](Chunk& chunk, const Piece& piece, const Part& part) {
        chunk.sums.add(target.check(piece, chunk.dtype, part.tensor), piece.numel);
    });
    return true;
}

bool queue_gather(PyObject* args) {
    Link* link;
    Pieces pieces("pieces");
    long long code;
    Table table("table");
    Step step;
    if (!PyArg_ParseTuple(args, "O&O&LO&O&", parse_link, &link, pieces.parse, &pieces, &code, table.parse, &table,
                          step.parse, &step)) {
        return false;
    }
    queue(*link, true, Dtype(code), table, pieces, [&](Chunk& chunk, const Piece& piece, const Part& part) {
        chunk.changes.add({step.check(piece), part}, piece.numel);
    });
    return true;
}

PyObject* advance(PyObject* args) {
    Link* link;
    int drain, threads;
    double seconds;
    if (!PyArg_ParseTuple(args, "O&pid", parse_link, &link, &drain, &threads, &seconds)) return nullptr;
    if (link->is_closed) refuse("The link is closed.");
    int64_t left;
    try {
        const Unlocked unlocked;
        left = link->advance(drain, threads, now() + seconds);
    } catch (const Broken& broken) {
        return Py_BuildValue("is", broken.group_rank, broken.reason.c_str());
    }
    return PyLong_FromLongLong(left);
}

template <void (Link::*kCall)()>
bool call(PyObject* args) {
    Link* link;
    if (!PyArg_ParseTuple(args, "O&", parse_link, &link)) return false;
    const Unlocked unlocked;
    (link->*kCall)();
    return true;
}

}  // namespace
}  // namespace zerorng

using namespace zerorng;
#endif

PyMethodDef link_methods[] = {
#if defined(__linux__)
    {"shm_link", method<make_shm_link>, METH_VARARGS, "A link through shared memory."},
    {"socket_link", method<make_socket_link>, METH_VARARGS, "A link over sockets."},
    {"queue_scatter", method<queue_scatter>, METH_VARARGS, "Queue a chunk of gradients, to be added by their owners."},
    {"queue_gather", method<queue_gather>, METH_VARARGS, "Queue a chunk of parameters, to be updated and shared."},
    {"advance_link", method<advance>, METH_VARARGS, "Work on the queued chunks."},
    {"serve_link", method<call<&Link::serve>>, METH_VARARGS, "Keep chunks moving between calls, until closed."},
    {"close_link", method<call<&Link::close>>, METH_VARARGS, "Forget all chunks."},
#endif
    {nullptr, nullptr, 0, nullptr},
};
