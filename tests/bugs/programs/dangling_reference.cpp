// cause: use-after-free. A reference into a vector outlives the vector's growth.
#include <memory>
#include <string>
#include <vector>

#include "busy.h"

struct Shape {
    virtual ~Shape() = default;
    virtual int corners() const = 0;
};

struct Square : Shape {
    int corners() const override { return 4; }
};

using Shapes = std::vector<std::unique_ptr<Shape>>;

static OPAQUE void add(Shapes &shapes) {
    shapes.push_back(std::make_unique<Square>()); // allocated, freed
}

static OPAQUE int count_corners(const std::unique_ptr<Shape> &shape) {
    return shape->corners(); // used
}

int main() {
    Shapes shapes;
    for (int i = 0; i < 4; i++)
        add(shapes);
    const auto &first = shapes.front();
    add(shapes);
    std::string title(30, '='); // reused
    busy();
    return count_corners(first) + title.size();
}
