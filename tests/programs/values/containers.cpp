// libstdc++'s containers, virtual calls and exceptions.
#include <algorithm>
#include <map>
#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

#include "finish.h"

struct Shape {
    virtual ~Shape() = default;
    virtual long area() const = 0;
};

struct Square : Shape {
    long side;
    explicit Square(long side) : side(side) {
        if (side == 7)
            throw std::invalid_argument("unlucky");
    }
    long area() const override { return side * side; }
};

int main() {
    std::map<std::string, std::shared_ptr<Shape>> shapes;
    std::vector<long> areas;
    for (long i = 0; i < 20; i++) {
        try {
            shapes.emplace("square number " + std::to_string(i * 13 % 20), std::make_shared<Square>(i));
        } catch (const std::exception &error) {
            areas.push_back(std::string(error.what()).size());
        }
    }
    for (auto &[name, shape] : shapes)
        areas.push_back(shape->area());
    std::sort(areas.begin(), areas.end());
    finish(areas[3] == 7);
}
