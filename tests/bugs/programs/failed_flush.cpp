// cause: uncaught-exception. A worker's exception is thrown again, after another has been thrown and caught.
#include <future>
#include <stdexcept>

#include "busy.h"

static OPAQUE void load() {
    throw std::invalid_argument("no such record"); // raised
}

static OPAQUE void flush() {
    try {
        throw std::runtime_error("the log is full");
    } catch (const std::runtime_error &) {
    }
}

int main() {
    auto loading = std::async(std::launch::deferred, load);
    loading.wait();
    flush();
    busy();
    loading.get();
}
