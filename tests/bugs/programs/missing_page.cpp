// cause: uncaught-exception. A bookmark is set beyond the last page.
#include <string>
#include <vector>

#include "busy.h"

struct Book {
    std::vector<std::string> pages{"one", "two", "three"};
    size_t bookmark = 0;

    OPAQUE void skip_to_end() {
        bookmark = 3; // stored
    }

    OPAQUE const std::string &open() const {
        return pages.at(bookmark); // raised
    }
};

int main() {
    Book book;
    book.skip_to_end();
    busy();
    return book.open().size();
}
