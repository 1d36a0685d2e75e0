// The dropout loop. philox.h includes this once an instruction set, after `Wide`, `kBatch` and `fill`.

template <class T>
inline void drop_run(T* out, const T* in, int64_t numel, uint64_t position, const Mask mask) {
    alignas(64) float factors[kBatch];
    for (int64_t done = 0; done < numel;) {
        const int skipped = (position + done) % 4;  // A run may start inside a block.
        const int count = std::min<int64_t>(kBatch - skipped, numel - done);
        fill(factors, (position + done) / 4, mask);
        int i = 0;
        for (; i + Wide::kWidth <= count; i += Wide::kWidth) {
            Wide::store(out + done + i, Wide::load(in + done + i) * Wide::load(factors + skipped + i));
        }
        for (; i < count; ++i) {
            Scalar<float>::store(out + done + i, Scalar<float>::load(in + done + i) * factors[skipped + i]);
        }
        done += count;
    }
}

template <class T>
inline void drop_rows(const Job& job, int64_t begin, int64_t end) {
    for (int64_t row = begin / job.run, column = begin % job.run; begin < end; ++row, column = 0) {
        const int64_t numel = std::min(job.run - column, end - begin);
        const uint64_t position = uint64_t(job.first) + uint64_t(row) * job.row_stride + column;
        drop_run(job.out.as<T>() + begin, job.in.as<T>() + begin, numel, position, job.mask);
        begin += numel;
    }
}

inline void drop(const Job& job, int64_t begin, int64_t end) {
    if (job.in.dtype == Dtype::float16) return drop_rows<Half>(job, begin, end);
    if (job.in.dtype == Dtype::bfloat16) return drop_rows<BFloat>(job, begin, end);
    drop_rows<float>(job, begin, end);
}
