// A native extension with one honest function and one that leaks.
extern "C" int tidy(size_t size) {
    void *scratch;
    return cudaMalloc(&scratch, size) || cudaFree(scratch);
}

extern "C" int leak(size_t size) {
    void *lost;
    return cudaMalloc(&lost, size);
}
